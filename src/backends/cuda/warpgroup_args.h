#pragma once

#include <cuda.h>

#include "backends/cuda/launches.h"
#include "backends/cuda/warpgroup_tiles.h"

namespace nybble::cuda {

// Maps of weights count in this many bytes, since a box is at most 256 units wide.
inline constexpr int kWeightMapUnit = 8;

struct WarpgroupArgs {
  // Both see a strip as a row. A box is one step's codes, or its records, for each strip of a block.
  CUtensorMap codes;
  CUtensorMap records;
  CUtensorMap tokens;  // unused for experts
  ProductArgs product;
  Tile tile;
  int splits = 1;
  int steps = 0;                     // through K: a tile each, or two for an input of bytes
  int record_bytes = 0;              // of a strip in a step
  uint32_t records_a_half_step = 0;  // over 2^32, since division is slow
  int row_tiles = 0;
  int weight_blocks = 0;
  int band = 1;  // row tiles that go through the weights together
};

WarpgroupArgs warpgroup_args(const ProductArgs& product, int members, ProductCut cut);

template <Element kElement>
cudaError_t launch_warpgroups_of(const Queue& queue, const WarpgroupArgs& args);

}  // namespace nybble::cuda
