#pragma once

// Heads that are too wide for one warp's registers, such as Gemma 4's of 512 channels. cuda_paged has kernels of their
// own for them, over the cache of attention_layout.h. The kernel table and the attention layer read this.

#include "backends/cuda/attention_layout.h"

namespace nybble::cuda {

inline constexpr int kWideHead = 512;

constexpr bool has_wide_heads(const AttentionProblem& shape) { return !shape.latent && shape.head_dim > kWidestHead; }
// Of a head in the cache of any tensor-core kernel.
constexpr int cached_channels(const AttentionProblem& shape) {
  return has_wide_heads(shape) ? kWideHead : padded_head(shape);
}

}  // namespace nybble::cuda
