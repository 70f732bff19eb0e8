#pragma once

// Finds the fastest GEMM tiles for a model on this device, for `nybble tune`, which stores them.

#include <vector>

#include "tools/kernel_benchmark.h"

namespace nybble {

struct TunedTile {
  TileRow row;
  double microseconds = 0;
  double estimated_tile_microseconds = 0;  // with the tile that the kernel picks by itself
};

// Times every legal tile of each distinct GEMM of the plan, at the top of each bucket that a step can reach.
std::vector<TunedTile> tune_tiles(const Plan& plan, EngineOptions options);

}  // namespace nybble
