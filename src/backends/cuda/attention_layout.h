#pragma once

// The KV cache on a GPU is [page][KV head][keys, then values][token][channel] in bf16 or E4M3. A latent one has no
// values.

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
constexpr int emulated_head(const AttentionProblem& shape) {
  return shape.fp8 ? round_up(shape.head_dim, 16) : shape.head_dim;
}
constexpr int padded_index(const AttentionProblem& shape) { return round_up(shape.index.dim, 32); }

// Of one layer, without its index keys.
constexpr size_t kv_page_bytes(const AttentionProblem& shape, int channels) {
  return (shape.fp8 ? sizeof(uint8_t) : sizeof(uint16_t)) * kPageTokens * channels *
         (shape.latent ? shape.kv_heads : 2 * shape.kv_heads);
}

// Under batch invariance the wgmma kernel takes the softmax of each segment of keys by itself, and merges them in
// order. Every fourth is a run longer, so that a long context has as many as a decode step has blocks to spare.
inline constexpr int kRunKeys = 128;
constexpr int runs_in_segment(int segment) { return 2 + segment / 4; }
constexpr int segment_start(int segment) {
  const int fours = segment / 4;
  return (2 * fours * (fours + 3) + segment % 4 * runs_in_segment(segment)) * kRunKeys;
}
constexpr int segment_of(int key) {
  int first = 0;
  while (segment_start(first + 4) <= key) first += 4;
  return first + (key - segment_start(first)) / (runs_in_segment(first) * kRunKeys);
}

// In E4M3, the two halves of every 16 channels alternate. ldmatrix moves pairs of bytes, and in this order the even
// and the odd bytes of what it gives a lane are each a fragment of mma, with or without its transposition.
constexpr int fp8_place(int channel) { return channel / 16 * 16 + channel % 8 * 2 + channel % 16 / 8; }

}  // namespace nybble::cuda
