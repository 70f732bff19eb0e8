#pragma once

// The KV cache on a GPU is [page][KV head][keys, then values][token][channel] in bf16.

namespace nybble::cuda {

inline constexpr int kWidestHead = 256;

// The tensor-core kernels are built for three head sizes, and pad the others with zeros.
constexpr int padded_head(int head_dim) { return head_dim <= 64 ? 64 : (head_dim <= 128 ? 128 : kWidestHead); }

}  // namespace nybble::cuda
