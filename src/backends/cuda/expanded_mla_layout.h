#pragma once

// The sizes of MLA's expanded form on Hopper, which the kernel table, the attention layer and the kernels all read.

#include "backends/cuda/attention_layout.h"

namespace nybble::cuda {

// Those of DeepSeek-V3 and Kimi-K2.
inline constexpr int kMlaRotary = 64;
inline constexpr int kMlaPlain = 128;
inline constexpr int kMlaValue = 128;

// Expanding a key costs what about 170 of its queries then save.
inline constexpr int kMinExpandedRows = 256;
// Of a block's queries, and of the keys that it takes at a time.
inline constexpr int kMlaTileRows = 128;
// What a tile carries from one slab of keys to the next: for each row its sums, and for each of the four lanes that
// share it the highest score and a total weight.
inline constexpr int kMlaCarriedFloats = kMlaTileRows * (kMlaValue + 8);

}  // namespace nybble::cuda
