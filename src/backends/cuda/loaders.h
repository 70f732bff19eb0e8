#pragma once

// What the rows of the kernel table load. A build without CUDA has the rows, so that it can explain a GPU, but not
// these.

#include "ops/backend.h"

namespace nybble::cuda {

std::unique_ptr<Linear> load_mma_linear(Backend& backend, const GroupedLinear& grouped);
std::unique_ptr<Linear> load_fp8_mma_linear(Backend& backend, const GroupedLinear& grouped);
std::unique_ptr<Linear> load_scaled_mma_linear(Backend& backend, const GroupedLinear& grouped);
std::unique_ptr<Linear> load_wgmma_linear(Backend& backend, const GroupedLinear& grouped);
std::unique_ptr<Attention> load_mma_attention(Backend& backend, const AttentionLayer& layer);
std::unique_ptr<Attention> load_wgmma_attention(Backend& backend, const AttentionLayer& layer);
std::unique_ptr<OpKernel> load_delta_net(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_rms_norm(Backend& backend, const OpProblem& problem);

}  // namespace nybble::cuda
