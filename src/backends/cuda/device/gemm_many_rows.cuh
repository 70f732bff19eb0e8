#pragma once

// The GEMM for many rows, which is bound by the tensor cores.
//
// A block is 2 x 2 warps, each with kSize strips and 16 * kSize tokens, so that a decoded weight serves many tokens.
// A stage of the pipeline is one tile of each of the block's strips, then its tokens' rows. Every sum runs over K in
// order, so the bits depend neither on kSize nor on the other rows.

#include "backends/cuda/device/gemm_io.cuh"
#include "backends/cuda/device/weight_traits.cuh"

namespace nybble::cuda {

template <typename Reader, int kSize>
struct ManyRows {
  static constexpr int kWarps = 4;
  static constexpr int kStrips = 2 * kSize;
  static constexpr int kTokens = 32 * kSize;
  static constexpr int kWeightBytes = round_up(kStrips * Reader::kBytes, 128);
  static constexpr int kStageBytes = kWeightBytes + kTokens * kTokenBytes;
  static constexpr int kStages = 4 * kStageBytes < kMaxSharedBytes - 1024 ? 4 : 3;
};

template <typename Reader, int kSize>
__global__ void __launch_bounds__(128, 2) gemm_many_rows(const GemmArgs args) {
  using Shape = ManyRows<Reader, kSize>;
  constexpr int kStages = Shape::kStages;
  extern __shared__ __align__(128) uint8_t shared[];
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const BlockWork work = BlockWork::in_grid(args, Shape::kTokens);
  if (work.rows == 0) return wait_for_last_kernel();
  const int first_strip = work.weight_block * Shape::kStrips;
  const int own_strip = warp / 2 * kSize;
  const int own_token = warp % 2 * 16 * kSize;
  const int tiles = args.layout.tiles;
  const uint32_t base = shared_address(shared);

  const typename Reader::template Fetcher<1> fetcher(args.layout, lane);
  const auto fetch_weights = [&](int tile, int stage) {
#pragma unroll
    for (int i = 0; i < Shape::kStrips; i += Shape::kWarps) {
      fetcher.fetch(args.layout, work.strip_at(args, first_strip + i + warp), tile, 1,
                    base + stage * Shape::kStageBytes + (i + warp) * Reader::kBytes);
    }
  };
  // The places of tokens past the last keep what they held. Their sums are not written.
  const int fetched_token = threadIdx.x / 8;
  uint32_t inputs_at[Shape::kTokens / 16];
#pragma unroll
  for (int i = 0; i < Shape::kTokens; i += 16) inputs_at[i / 16] = work.input_at(args, fetched_token + i) + lane % 8;
  const auto fetch_tokens = [&](int tile, int stage) {
    const uint32_t to =
        base + stage * Shape::kStageBytes + Shape::kWeightBytes + swizzled<kTokenBytes>(fetched_token, lane % 8);
#pragma unroll
    for (int i = 0; i < Shape::kTokens; i += 16) {
      if (fetched_token + i < work.rows)
        copy_async(to + i * kTokenBytes, static_cast<const uint4*>(args.input.data) + (inputs_at[i / 16] + tile * 8));
    }
  };

  for (int tile = 0; tile < min(tiles, kStages - 1); ++tile) fetch_weights(tile, tile);
  wait_for_last_kernel();
  for (int tile = 0; tile < kStages - 1; ++tile) {
    if (tile < tiles) fetch_tokens(tile, tile);
    commit_copies();
  }

  float4 sums[kSize][2 * kSize] = {};
  for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = stage == kStages - 1 ? 0 : stage + 1) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    Reader readers[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      readers[i].load(shared + stage * Shape::kStageBytes + (own_strip + i) * Reader::kBytes, args.layout.zero_points,
                      lane);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint4 inputs[kSize];
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        const int token = own_token + 16 * j + lane / 16 * 8 + lane % 8;
        inputs[j] = load_matrices(base + stage * Shape::kStageBytes + Shape::kWeightBytes +
                                  swizzled<kTokenBytes>(token, 2 * step + lane / 8 % 2));
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const uint4 weights = readers[i].operand(step);
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          multiply_add(sums[i][2 * j], weights, inputs[j].x, inputs[j].y);
          multiply_add(sums[i][2 * j + 1], weights, inputs[j].z, inputs[j].w);
        }
      }
      // The next copies are issued once the tensor cores have work.
      if (step == 0) {
        if (const int next = tile + kStages - 1; next < tiles) {
          fetch_weights(next, stage == 0 ? kStages - 1 : stage - 1);
          fetch_tokens(next, stage == 0 ? kStages - 1 : stage - 1);
        }
        commit_copies();
      }
    }
  }

  let_next_kernel_start();
  int own_rows[4 * kSize];
#pragma unroll
  for (int j = 0; j < 4 * kSize; ++j) own_rows[j] = work.output_row(args, own_token + j / 2 * 8 + lane % 4 * 2 + j % 2);
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const OutputPair output(args, work, first_strip + own_strip + i, lane);
    float3 before[4 * kSize];
#pragma unroll
    for (int j = 0; j < 4 * kSize; ++j) before[j] = output.read(args, own_rows[j]);
#pragma unroll
    for (int j = 0; j < 4 * kSize; ++j) {
      const float4& sum = sums[i][j / 2];
      output.write(args, own_rows[j], before[j], j % 2 ? sum.y : sum.x, j % 2 ? sum.w : sum.z);
    }
  }
}

template <typename Reader, int kSize>
cudaError_t launch_many_rows(const Queue& queue, const GemmArgs& args) {
  using Shape = ManyRows<Reader, kSize>;
  return launch(queue, gemm_many_rows<Reader, kSize>, BlockWork::grid(args, Shape::kTokens, Shape::kStrips),
                Shape::kWarps * kWarp, Shape::kStages * Shape::kStageBytes, args);
}

}  // namespace nybble::cuda
