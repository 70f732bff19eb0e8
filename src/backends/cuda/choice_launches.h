#pragma once

// What the host asks of the kernel for DeepSeek-V4's choice of experts.

#include "backends/cuda/queue.h"
#include "ops/matrix.h"

namespace nybble::cuda {

// As in SoftplusChoiceOp without a list. Both operands are fp32.
struct SoftplusChoiceArgs {
  const float* biases = nullptr;  // on the device
  int top_k = 0;
  float not_chosen = 0;
  float least_chosen = 0;
  Matrix logits;
  Matrix output;
};
cudaError_t launch_softplus_choice(const Queue& queue, const SoftplusChoiceArgs& args, int rows);

}  // namespace nybble::cuda
