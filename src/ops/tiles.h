#pragma once

// GEMM tile shapes, and a choice of one for each range of batch sizes. `tune` measures the choices, selection attaches
// them to a layer, and its kernel looks one up at each call.

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>

namespace nybble {

// The part of a GEMM that one block or task computes. Tiles change the speed, never the bits.
struct Tile {
  int outputs = 0;
  int rows = 0;

  bool operator==(const Tile&) const = default;
};

inline std::string to_string(Tile tile) { return std::to_string(tile.outputs) + "x" + std::to_string(tile.rows); }

// The most tokens of each bucket. The last also takes all counts above it.
inline constexpr auto kTokenBuckets = std::to_array({1, 16, 32, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096, 8192});

inline size_t bucket_of(int tokens) {
  return std::lower_bound(kTokenBuckets.begin(), kTokenBuckets.end() - 1, tokens) - kTokenBuckets.begin();
}

// One for each bucket. Where a tile is empty or not legal, the kernel goes by its own estimate.
using TileChoices = std::array<Tile, kTokenBuckets.size()>;

inline TileChoices everywhere(Tile tile) {
  TileChoices choices;
  choices.fill(tile);
  return choices;
}

}  // namespace nybble
