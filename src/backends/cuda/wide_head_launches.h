#pragma once

// What the attention layer asks of device/wide_attention.cu.

#include "backends/cuda/attention_launches.h"
#include "backends/cuda/wide_heads.h"

namespace nybble::cuda {

cudaError_t launch_wide_attention(const Queue& queue, const AttentionArgs& args);

}  // namespace nybble::cuda
