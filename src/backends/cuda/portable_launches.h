#pragma once

// The kernels of the portable ops, which the build gathers from their folders into one file.

#include <string_view>

#include "backends/cuda/launches.h"
#include "backends/gpu/portable_args.h"

namespace nybble::cuda {

struct PortablePointers {
  void* operands[gpu::kOutputOperand + 1];
  const float* constants;
  float* state;
  const int* step;
};

using PortableLauncher = cudaError_t (*)(const Queue& queue, dim3 blocks, int threads, const PortablePointers& pointers,
                                         const gpu::PortableArgs& args);
PortableLauncher portable_launcher(std::string_view op);

}  // namespace nybble::cuda
