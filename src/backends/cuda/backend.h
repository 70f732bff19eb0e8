#pragma once

// The CUDA back end's entry points: its rows of the kernel table, finding a GPU, and the back end itself.
// backends/registry/ calls them. No CUDA type appears here, so a build without nvcc has them too.

#include <memory>

#include "ops/backend.h"
#include "ops/dense_algebra.h"
#include "ops/selection.h"

namespace nybble::cuda {

// This back end's rows of the kernel table.
KernelTable kernels();

// Whether the program was built with CUDA and the driver reports a GPU.
bool has_device();

// The GPU of a rank, by its number on this machine; ranks take the GPUs in turn. Fails with the reason if it cannot be
// used.
Platform detect_platform(int rank_on_host = 0);

// What a process that started on this GPU would find free. It leaves nothing behind there.
uint64_t free_memory(int index);

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options);

// On the GPU of the last back end. Fails with the names of its libraries if they are missing.
std::unique_ptr<DenseAlgebra> open_dense_algebra();

}  // namespace nybble::cuda
