#pragma once

// What the host asks of the kernels that read and write a residual of four streams.

#include <array>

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

// As in HyperReadOp, with four logits, or as in GatedReadOp, with one for each value. A stream has a multiple of 8.
struct StreamReadArgs {
  std::array<float, 4> biases{};
  float scale = 1;
  float epsilon = 0;
  Matrix streams;
  Matrix logits;
  Matrix output;
};
cudaError_t launch_stream_read(const Queue& queue, const StreamReadArgs& args, int rows);
cudaError_t launch_gated_write(const Queue& queue, const Matrix& result, const Matrix& logits, const Matrix& streams,
                               int rows);

}  // namespace nybble::cuda
