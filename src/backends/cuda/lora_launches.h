#pragma once

// What the host asks of LoRA's two kernels. ops/lora.h describes their tiles, tables and terms.

#include "backends/cuda/lora_limits.h"
#include "backends/cuda/queue.h"
#include "ops/linear.h"
#include "ops/lora_tiles.h"

namespace nybble::cuda {

struct LoraArgs {
  const int32_t* tiles = nullptr;
  int tile_count = 0;
  int rank = 0;  // the room of each part
  int sums = 0;
  int terms = 0;
  Matrix table;
  Matrix shrunk;
};

struct LoraExpansion {
  Matrix before;  // the GEMM's output
  Matrix output;  // the same, unless it is gated
  Gating gating;
  // The mean square of a row is its squares times the first, plus the second.
  float share = 0;
  float epsilon = 1;
  int part_ends[kMaxLoraParts] = {};
};

cudaError_t launch_lora_shrink(const Queue& queue, const LoraArgs& args, const Matrix& input);
cudaError_t launch_lora_expand(const Queue& queue, const LoraArgs& args, const LoraExpansion& expansion);

}  // namespace nybble::cuda
