#pragma once

// What the rows of the kernel table load. A build without OpenCL has the rows, so that it can explain a GPU, but not
// these.

#include "ops/backend.h"

namespace nybble::opencl {

std::unique_ptr<Linear> load_fused_linear(Backend& backend, const GroupedLinear& grouped);
std::unique_ptr<Linear> load_matrix_linear(Backend& backend, const GroupedLinear& grouped);
std::unique_ptr<Attention> load_matrix_attention(Backend& backend, const AttentionLayer& layer);
std::unique_ptr<Attention> load_paged_attention(Backend& backend, const AttentionLayer& layer);

}  // namespace nybble::opencl
