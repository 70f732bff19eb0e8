#pragma once

// What the host asks of the kernel for Nemotron's activation.

#include "backends/cuda/queue.h"
#include "ops/matrix.h"

namespace nybble::cuda {

// Both are of bf16, and have a multiple of 8 columns.
cudaError_t launch_squared_relu(const Queue& queue, const Matrix& input, const Matrix& output, int rows);

}  // namespace nybble::cuda
