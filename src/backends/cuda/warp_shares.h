#pragma once

// How Hopper's product for two to eight tokens shares out K and a block's shared memory.

#include <optional>

#include "backends/cuda/warpgroup_tiles.h"

namespace nybble::cuda {

inline constexpr int kMostSeveralRows = 8;
inline constexpr int kMostSummingWarps = 14;
inline constexpr int kStripsAtOnce = 2;
// What a block that keeps others of its kernel off a multiprocessor leaves for one of the next kernel.
inline constexpr int kMostSharingBlockBytes = 112 * 1024;

// A warp has its ring, its slots, any room for sums, the sums of its inputs' squares and its barriers, in that order.
// The two barriers of the handover follow the last warp's.
struct WarpShares {
  int warps = 0;
  int stages = 0;
  int slots = 0;              // runs of the tokens that a warp holds
  bool keeps_tokens = false;  // there is a slot for each of a warp's runs
  int slots_at = 0;
  int sums_at = 0;
  int squares_at = 0;
  int barriers_at = 0;
  int warp_bytes = 0;

  int block_bytes() const { return warps * warp_bytes + 2 * static_cast<int>(sizeof(uint64_t)); }
};

// Nothing if another regime takes this product.
std::optional<WarpShares> share_several_rows(const ProductShape& shape);

}  // namespace nybble::cuda
