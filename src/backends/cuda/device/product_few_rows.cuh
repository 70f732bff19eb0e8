#pragma once

// The product for few rows, which is bound by reading the weights.
//
// A block takes kStrips strips and up to 8 * kTokenTiles tokens. Warp w sums tiles w, w + 8, ... through a ring of its
// own in shared memory, so the loop has no barrier; a stage is the strips' tiles, then the tokens' rows. The rings fill
// with weights while the last kernel still runs. The eight sums are added in order, so the bits depend on K alone.

#include <algorithm>

#include "backends/cuda/device/product_io.cuh"
#include "backends/cuda/device/weight_traits.cuh"

namespace nybble::cuda {

template <typename Reader, int kStrips, int kTokenTiles>
struct FewRows {
  static constexpr int kWarps = 8;
  static constexpr int kTokens = 8 * kTokenTiles;
  static constexpr int kWeightBytes = round_up(kStrips * Reader::kBytes, 32);
  static constexpr int kWidestStage = kWeightBytes + kTokens * kTokenBytes;
  static constexpr int kStages =
      std::min(std::max(4800 / kWeightBytes, 3), (kMostSharedBytes - 1024) / (kWarps * kWidestStage));
  static_assert(kStages >= 2);

  static constexpr int stage_bytes(int rows) { return kWeightBytes + (rows < kTokens ? rows : kTokens) * kTokenBytes; }
};

template <typename Reader, int kStrips, int kTokenTiles>
__global__ void __launch_bounds__(256) product_few_rows(const ProductArgs args) {
  using Shape = FewRows<Reader, kStrips, kTokenTiles>;
  constexpr int kWarps = Shape::kWarps;
  constexpr int kStages = Shape::kStages;
  extern __shared__ __align__(128) uint8_t shared[];
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int first_strip = row_block() * kStrips;
  const int first_token = blockIdx.x * Shape::kTokens;
  const int tokens = min(Shape::kTokens, args.rows - first_token);
  const int stage_bytes = Shape::stage_bytes(args.rows);
  const int tiles = args.layout.tiles;
  uint8_t* ring = shared + warp * kStages * stage_bytes;
  const uint32_t ring_address = shared_address(ring);

  const uint8_t* strips[kStrips];
#pragma unroll
  for (int i = 0; i < kStrips; ++i) strips[i] = strip_at(args, first_strip + i);
  const float inverse = __frcp_rn(args.layout.tiles_per_record);
  const auto fetch_weights = [&](int tile, int stage_at) {
    const int record = Reader::record_of(tile, inverse);
#pragma unroll
    for (int i = 0; i < kStrips; ++i)
      Reader::fetch(args.layout, strips[i], tile, record, lane, ring_address + stage_at + i * Reader::kBytes);
  };
  const uint16_t* first_row = args.input.row<uint16_t>(first_token + lane / 8);
  const auto fetch_tokens = [&](int tile, int stage_at) {
#pragma unroll
    for (int i = 0; i < Shape::kTokens; i += 4) {
      if (i + lane / 8 >= tokens) break;
      fetch_inputs(args.input, first_row + i * args.input.stride, tile, lane % 8,
                   ring_address + stage_at + Shape::kWeightBytes + swizzled<kTokenBytes>(i + lane / 8, lane % 8));
    }
  };

#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    if (warp + stage * kWarps < tiles) fetch_weights(warp + stage * kWarps, stage * stage_bytes);
  }
  // The first warps each finish one strip for eight tokens.
  const bool finishes = warp < kStrips * kTokenTiles;
  const OutputPair output(args, first_strip + warp / kTokenTiles % kStrips, lane);
  const int output_token = finishes ? first_token + warp % kTokenTiles * 8 + lane % 4 * 2 : args.rows;

  wait_for_last_kernel();
  let_next_kernel_start();
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    if (warp + stage * kWarps < tiles) fetch_tokens(warp + stage * kWarps, stage * stage_bytes);
    commit_copies();
  }
  const float3 before[2] = {output.read(args, output_token), output.read(args, output_token + 1)};

  float4 sums[kStrips][kTokenTiles] = {};
  int stage_at = 0;
  for (int tile = warp; tile < tiles; tile += kWarps) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    uint4 inputs[kTokenTiles][2];
#pragma unroll
    for (int i = 0; i < kTokenTiles * 2; ++i) {
      // Columns past the last token repeat it, and are not written.
      const int token = min(i / 2 * 8 + lane % 8, tokens - 1);
      inputs[i / 2][i % 2] = load_matrices(ring_address + stage_at + Shape::kWeightBytes +
                                           swizzled<kTokenBytes>(token, i % 2 * 4 + lane / 8));
    }
    Reader readers[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i)
      readers[i].load(ring + stage_at + i * Reader::kBytes, args.layout.zero_points, lane);
    __syncwarp();
    if (const int next = tile + kStages * kWarps; next < tiles) {
      fetch_weights(next, stage_at);
      fetch_tokens(next, stage_at);
    }
    commit_copies();
    stage_at = stage_at == (kStages - 1) * stage_bytes ? 0 : stage_at + stage_bytes;

#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        const uint4 weights = readers[i].operand(step);
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          const uint4& x = inputs[j][step / 2];
          multiply_add(sums[i][j], weights, step % 2 ? x.z : x.x, step % 2 ? x.w : x.y);
        }
      }
    }
  }

  static_assert(kStrips * kTokenTiles * kWarp * sizeof(float4) <= kStages * Shape::kWeightBytes);
#pragma unroll
  for (int i = 0; i < kStrips * kTokenTiles; ++i)
    reinterpret_cast<float4*>(ring)[i * kWarp + lane] = sums[i / kTokenTiles][i % kTokenTiles];
  __syncthreads();
  if (!finishes) return;
  float4 total = {};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    const float4 part = reinterpret_cast<const float4*>(shared + other * kStages * stage_bytes)[threadIdx.x];
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  output.write(args, output_token, before[0], total.x, total.z);
  output.write(args, output_token + 1, before[1], total.y, total.w);
}

template <typename Reader, int kStrips, int kTokenTiles>
cudaError_t launch_few_rows(const Queue& queue, const ProductArgs& args) {
  using Shape = FewRows<Reader, kStrips, kTokenTiles>;
  return launch(queue, product_few_rows<Reader, kStrips, kTokenTiles>,
                product_grid(ceil_div(args.rows, Shape::kTokens), ceil_div(args.outputs, kStrips * kStripRows)),
                Shape::kWarps * kWarp, Shape::kWarps * Shape::kStages * Shape::stage_bytes(args.rows), args);
}

}  // namespace nybble::cuda
