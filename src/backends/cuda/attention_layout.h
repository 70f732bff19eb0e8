#pragma once

// The KV cache on a GPU is [page][KV head][keys, then values][token][channel] in bf16. A latent one has no values.

#include "ops/attention.h"

namespace nybble::cuda {

inline constexpr int kWidestHead = 256;
inline constexpr int kLatentSlice = 64;
inline constexpr int kWidestLatent = 576;

// The tensor-core kernels are built for a few head sizes, and pad the others with zeros.
constexpr int padded_head(const AttentionProblem& shape) {
  if (shape.latent) return round_up(shape.head_dim, kLatentSlice);
  return shape.head_dim <= 64 ? 64 : (shape.head_dim <= 128 ? 128 : kWidestHead);
}
constexpr int padded_index(const AttentionProblem& shape) { return round_up(shape.index.dim, 32); }

}  // namespace nybble::cuda
