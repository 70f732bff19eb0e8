#pragma once

// What the host asks of the kernel that writes a block's result to the streams of hyper-connections.

#include "backends/cuda/queue.h"
#include "ops/matrix.h"

namespace nybble::cuda {

// As in HyperWriteOp. All operands are fp32.
struct HyperWriteArgs {
  const float* biases = nullptr;  // on the device
  float post_scale = 1;
  float matrix_scale = 1;
  int rounds = 1;
  float epsilon = 0;
  Matrix result;
  Matrix logits;
  Matrix streams;
};
cudaError_t launch_hyper_write(const Queue& queue, const HyperWriteArgs& args, int rows);

}  // namespace nybble::cuda
