#pragma once

// The GEMM for many rows, which is bound by the tensor cores.
//
// A block is 2 x 2 warps, each with kSize strips and 16 * kSize tokens, so that a decoded weight serves many tokens.
// A stage of the pipeline is kTiles tiles of each of the block's strips, then its tokens' rows, then any scales of
// those. Every sum runs over K in order, so the bits depend neither on kSize nor on the other rows.
//
// `Mma` multiplies a stage with one kind of tensor core: Bf16Mma below, or those of gemm_fp8.cu and gemm_scaled.cu.

#include "backends/cuda/device/gemm_io.cuh"
#include "backends/cuda/device/weight_traits.cuh"

namespace nybble::cuda {

// A warp's share of a stage in shared memory.
template <typename Mma>
struct WarpStage {
  const uint8_t* strips;
  uint32_t tokens;
  const uint32_t* token_scales;  // [tile][token of the block], from the warp's first token on
  int tiles;                     // that are left, from this stage on
  int lane;

  NYBBLE_DEVICE const uint8_t* codes(int strip, int tile = 0) const {
    return strips + (strip * Mma::kTiles + tile) * Mma::Reader::kBytes;
  }
  NYBBLE_DEVICE const uint8_t* record(int strip, int tile = 0) const {
    return codes(strip, tile) + Mma::Reader::kCodeBytes;
  }
  // Operand B of two steps: the first 64 bytes of these tokens.
  NYBBLE_DEVICE uint4 eight_tokens(int index) const {
    return load_matrices(tokens + swizzled<Mma::kRowBytes>(8 * index + lane % 8, lane / 8));
  }
};

template <typename TileReaderType>
struct Bf16Mma {
  using Reader = TileReaderType;
  static constexpr int kTiles = 1;               // in a stage
  static constexpr int kRowBytes = kTokenBytes;  // of a token in a stage
  static constexpr int kTilesAScale = 0;         // that share a word of GemmArgs::group_scales, if it reads those
  static constexpr float kSumFactor = 1;

  // `fetch_next` issues the next copies, which is best done once the tensor cores have work.
  template <int kSize>
  static NYBBLE_DEVICE void multiply(const GemmArgs& args, const WarpStage<Bf16Mma>& stage,
                                     float4 (&sums)[kSize][2 * kSize], const auto& fetch_next) {
    const int lane = stage.lane;
    Reader readers[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) readers[i].load(stage.codes(i), args.layout.zero_points, lane);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint4 inputs[kSize];
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        const int token = 16 * j + lane / 16 * 8 + lane % 8;
        inputs[j] = load_matrices(stage.tokens + swizzled<kRowBytes>(token, 2 * step + lane / 8 % 2));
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
      if (step == 0) fetch_next();
    }
  }
};

template <typename Mma, int kSize>
struct ManyRows {
  static constexpr int kWarps = 4;
  static constexpr int kStrips = 2 * kSize;
  static constexpr int kTokens = 32 * kSize;
  static constexpr int kStripBytes = Mma::kTiles * Mma::Reader::kBytes;
  static constexpr int kTokensAt = round_up(kStrips * kStripBytes, 128);
  static constexpr int kScalesAt = kTokensAt + kTokens * Mma::kRowBytes;
  static constexpr int kStageBytes = kScalesAt + (Mma::kTilesAScale > 0 ? Mma::kTiles * kTokens * sizeof(float) : 0);
  static constexpr int kStages = 4 * kStageBytes < kMaxSharedBytes - 1024 ? 4 : 3;
  static constexpr int kRowChunks = Mma::kRowBytes / 16;
  static constexpr int kRowsAtOnce = kWarps * kWarp / kRowChunks;
};

template <typename Mma, int kSize>
__global__ void __launch_bounds__(128, 2) gemm_many_rows(const GemmArgs args) {
  using Shape = ManyRows<Mma, kSize>;
  constexpr int kStages = Shape::kStages;
  extern __shared__ __align__(128) uint8_t shared[];
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const BlockWork work = BlockWork::in_grid(args, Shape::kTokens);
  if (work.rows == 0) return wait_for_last_kernel();
  const int first_strip = work.weight_block * Shape::kStrips;
  const int own_strip = warp / 2 * kSize;
  const int own_token = warp % 2 * 16 * kSize;
  const int steps = ceil_div(args.layout.tiles, Mma::kTiles);
  const auto tiles_from = [&](int step) { return Mma::kTiles == 1 ? 1 : args.layout.tiles - step * Mma::kTiles; };
  const uint32_t base = shared_address(shared);

  const typename Mma::Reader::template Fetcher<Mma::kTiles> fetcher(args.layout, lane);
  const auto fetch_weights = [&](int step, int stage) {
#pragma unroll
    for (int i = 0; i < Shape::kStrips; i += Shape::kWarps) {
      fetcher.fetch(args.layout, work.strip_at(args, first_strip + i + warp), step * Mma::kTiles,
                    min(Mma::kTiles, tiles_from(step)),
                    base + stage * Shape::kStageBytes + (i + warp) * Shape::kStripBytes);
    }
  };
  // The places of tokens past the last keep what they held. Their sums are not written.
  const int fetched_token = threadIdx.x / Shape::kRowChunks;
  const int fetched_chunk = lane % Shape::kRowChunks;
  uint32_t inputs_at[Shape::kTokens / Shape::kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < Shape::kTokens; i += Shape::kRowsAtOnce)
    inputs_at[i / Shape::kRowsAtOnce] = work.input_at(args, fetched_token + i) + fetched_chunk;
  const bool fetches_scales = Mma::kTilesAScale > 0 && args.group_scales != nullptr && threadIdx.x < work.rows;
  const int scaled_row = fetches_scales ? BlockWork::input_row(args, work.output_row(args, threadIdx.x)) : 0;
  const auto fetch_tokens = [&](int step, int stage) {
    const uint32_t start = base + stage * Shape::kStageBytes;
    const uint32_t to = start + Shape::kTokensAt + swizzled<Mma::kRowBytes>(fetched_token, fetched_chunk);
#pragma unroll
    for (int i = 0; i < Shape::kTokens; i += Shape::kRowsAtOnce) {
      if (fetched_token + i >= work.rows) continue;
      copy_async(to + i * Mma::kRowBytes, static_cast<const uint4*>(args.input.data) +
                                              (inputs_at[i / Shape::kRowsAtOnce] + step * Shape::kRowChunks));
    }
    if constexpr (Mma::kTilesAScale > 0) {
#pragma unroll
      for (int tile = 0; tile < Mma::kTiles; ++tile) {
        if (!fetches_scales || tile >= tiles_from(step)) continue;
        const int group = (step * Mma::kTiles + tile) / Mma::kTilesAScale;
        copy_word_async(start + Shape::kScalesAt + (tile * Shape::kTokens + threadIdx.x) * sizeof(float),
                        args.group_scales + group * args.group_scales_stride + scaled_row);
      }
    }
  };

  for (int step = 0; step < min(steps, kStages - 1); ++step) fetch_weights(step, step);
  wait_for_last_kernel();
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) fetch_tokens(step, step);
    commit_copies();
  }

  float4 sums[kSize][2 * kSize] = {};
  for (int step = 0, stage = 0; step < steps; ++step, stage = stage == kStages - 1 ? 0 : stage + 1) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const int start = stage * Shape::kStageBytes;
    const WarpStage<Mma> own{
        shared + start + own_strip * Shape::kStripBytes, base + start + Shape::kTokensAt + own_token * Mma::kRowBytes,
        reinterpret_cast<const uint32_t*>(shared + start + Shape::kScalesAt) + own_token, tiles_from(step), lane};
    Mma::multiply(args, own, sums, [&] {
      if (const int next = step + kStages - 1; next < steps) {
        fetch_weights(next, stage == 0 ? kStages - 1 : stage - 1);
        fetch_tokens(next, stage == 0 ? kStages - 1 : stage - 1);
      }
      commit_copies();
    });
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
      output.write(args, own_rows[j], before[j], Mma::kSumFactor * (j % 2 ? sum.y : sum.x),
                   Mma::kSumFactor * (j % 2 ? sum.w : sum.z));
    }
  }
}

// For a call that takes_many_rows().
template <typename Mma>
cudaError_t launch_many_rows(const Queue& queue, const GemmArgs& args) {
  const auto launch_size = [&]<int kSize>() {
    using Shape = ManyRows<Mma, kSize>;
    return launch(queue, gemm_many_rows<Mma, kSize>, BlockWork::grid(args, Shape::kTokens, Shape::kStrips),
                  Shape::kWarps * kWarp, Shape::kStages * Shape::kStageBytes, args);
  };
  return rows_a_block(queue, args) == 128 ? launch_size.template operator()<4>() : launch_size.template operator()<2>();
}

}  // namespace nybble::cuda
