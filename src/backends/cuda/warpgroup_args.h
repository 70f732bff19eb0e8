#pragma once

// The arguments of Hopper's wgmma GEMM, with the TMA descriptors of its weights and inputs. linear.cpp builds them on
// the host, and device/gemm_warpgroups.cuh has the kernel.

#include <cuda.h>

#include "backends/cuda/launches.h"
#include "backends/cuda/warpgroup_tiles.h"

namespace nybble::cuda {

// The TMA maps of weights count in units of this many bytes, since a box is at most 256 units wide.
inline constexpr int kWeightMapUnit = 8;

struct WarpgroupArgs {
  // Both see a strip as a row. A box is one step's codes, or its records, for each strip of a block.
  CUtensorMap codes;
  CUtensorMap records;
  CUtensorMap tokens;  // unused for experts
  GemmArgs gemm;
  GemmCut cut;
  float4* parked_sums = nullptr;     // parked_bytes() of them, where a block takes several segments
  int record_bytes = 0;              // of a strip in a step
  uint32_t records_a_half_step = 0;  // in fixed point, times 2^32, which saves a division
  int row_tiles = 0;
  int weight_blocks = 0;
  bool reads_weights_once = false;
  int band = 1;  // row tiles that go through the weights together
};

constexpr size_t parked_bytes(const Queue& queue) {
  return sizeof(float) * queue.multiprocessors * kWarpgroupTiles.back().outputs * kWarpgroupTiles.back().rows;
}

WarpgroupArgs warpgroup_args(const GemmArgs& gemm, int members, const GemmCut& cut);

template <Element kElement>
cudaError_t launch_warpgroups_of(const Queue& queue, const WarpgroupArgs& args);

}  // namespace nybble::cuda
