#pragma once

// The GEMM for few rows, which is bound by reading the weights.
//
// A block takes kStrips strips and up to kTokens tokens. Each warp sums an eighth of the tiles, through a ring of its
// own in shared memory, so the loop has no barrier. A stage is a run of kRun tiles of each strip, then a swizzled row
// for each token. The rings fill with weights while the last kernel still runs. The eight sums are added in order, so
// a run repeats. On Hopper the blocks of a cluster may share out K first.

#include <algorithm>

#include "backends/cuda/device/cluster_sum.cuh"
#include "backends/cuda/device/gemm_io.cuh"
#include "backends/cuda/device/prefetch.cuh"
#include "backends/cuda/device/weight_traits.cuh"

namespace nybble::cuda {

template <typename Reader, int kStrips, int kRun, int kTokens>
struct FewRows {
  static constexpr int kWarps = 8;
  static constexpr int kTokenTiles = ceil_div(kTokens, 8);
  static constexpr int kRowBytes = kRun * kTokenBytes;
  static constexpr int kWeightBytes = round_up(kStrips * kRun * Reader::kBytes, 32);
  static constexpr int kStages =
      std::min(3, (kMaxSharedBytes - 1024) / (kWarps * (kWeightBytes + kTokens * kRowBytes)));
  static_assert(kStages >= 2);
  using Total = ClusterSum<kStrips * kTokenTiles * kWarp>;

  static constexpr int stage_bytes(int rows) { return kWeightBytes + (rows < kTokens ? rows : kTokens) * kRowBytes; }
  // A short K takes less, which leaves room for the next kernel.
  static constexpr int ring_bytes(const GemmArgs& args, int split_bits) {
    return (ceil_div(args.layout.tiles >> split_bits, kWarps * kRun) < kStages ? 2 : kStages) * stage_bytes(args.rows);
  }
};

template <typename Reader, int kStrips, int kRun, int kTokens>
__global__ void __launch_bounds__(256, kStrips == 1 ? 5 : (kStrips == 2 ? 3 : 2))
    gemm_few_rows(const GemmArgs args, int split_bits) {
  using Shape = FewRows<Reader, kStrips, kRun, kTokens>;
  constexpr int kWarps = Shape::kWarps;
  constexpr int kStages = Shape::kStages;
  constexpr int kTokenTiles = Shape::kTokenTiles;
  extern __shared__ __align__(128) uint8_t shared[];
  // The shuffle tells the compiler that all lanes agree, which moves the addresses to uniform registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int lane = threadIdx.x % kWarp;
  const BlockWork work = BlockWork::in_grid(args, kTokens, blockIdx.x >> split_bits);
  if (work.rows == 0) return wait_for_last_kernel();
  const int first_strip = work.weight_block * kStrips;
  const int tokens = work.rows;
  const int stage_bytes = Shape::stage_bytes(args.rows);
  const int ring_bytes = Shape::ring_bytes(args, split_bits);
  const int split = blockIdx.x & ((1 << split_bits) - 1);
  const auto first_tile = [&](int of_warp) {
    return args.layout.tiles * (split * kWarps + of_warp) / kWarps >> split_bits;
  };
  const Range tiles = {first_tile(warp), first_tile(warp + 1)};
  uint8_t* ring = shared + warp * ring_bytes;
  const uint32_t ring_address = shared_address(ring);

  const typename Reader::template Fetcher<kRun> fetcher(args.layout, lane);
  const auto fetch_weights = [&](int first, int stage_at) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      fetcher.fetch(args.layout, work.strip_at(args, first_strip + i), first, min(kRun, tiles.end - first),
                    ring_address + stage_at + i * kRun * Reader::kBytes);
    }
  };
  constexpr int kRowLanes = 8 * kRun;
  constexpr int kRowsAtOnce = kWarp / kRowLanes;
  uint32_t inputs_at[ceil_div(kTokens, kRowsAtOnce)];
  const auto fetch_tokens = [&](int first, int stage_at) {
    const int wanted = first + lane % kRowLanes / 8 < tiles.end ? tokens : 0;
#pragma unroll
    for (int i = 0; i < kTokens; i += kRowsAtOnce) {
      const int token = i + lane / kRowLanes;
      const uint32_t to =
          ring_address + stage_at + Shape::kWeightBytes + swizzled<Shape::kRowBytes>(token, lane % kRowLanes);
      if (token < wanted)
        copy_async(to, static_cast<const uint4*>(args.input.data) + (inputs_at[i / kRowsAtOnce] + first * 8));
    }
  };

#pragma unroll 1
  for (int stage = 0; stage < kStages && stage * kRun < tiles.size(); ++stage)
    fetch_weights(tiles.begin + stage * kRun, stage * stage_bytes);
#pragma unroll
  for (int i = 0; i < kTokens; i += kRowsAtOnce)
    inputs_at[i / kRowsAtOnce] = work.input_at(args, i + lane / kRowLanes) + lane % kRowLanes;
  // The first warps each finish one strip for eight tokens.
  const bool finishes = warp < kStrips * kTokenTiles;
  const OutputPair output(args, work, first_strip + warp / kTokenTiles % kStrips, lane);
  const int own_token = warp % kTokenTiles * 8 + lane % 4 * 2;
  const int own_rows[2] = {work.output_row(args, finishes ? own_token : kTokens),
                           work.output_row(args, finishes ? own_token + 1 : kTokens)};
  const typename Shape::Total of_cluster(shared + kWarps * ring_bytes, 1 << split_bits, split);

  prefetch_while_waiting(args.prefetch, warp);
  wait_for_last_kernel();
  let_next_kernel_start();
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    fetch_tokens(tiles.begin + stage * kRun, stage * stage_bytes);
    commit_copies();
  }
  const float3 before[2] = {output.read(args, own_rows[0]), output.read(args, own_rows[1])};

  float4 sums[kStrips][kTokenTiles] = {};
  int stage_at = 0;
  for (int first = tiles.begin; first < tiles.end; first += kRun) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kRun; ++tile) {
      if (first + tile >= tiles.end) break;
      Reader readers[kStrips];
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        readers[i].load(ring + stage_at + (i * kRun + tile) * Reader::kBytes, args.layout.zero_points, lane);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4 inputs[kTokenTiles];
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          // Columns past the last token repeat it, and are not written.
          const uint32_t at = swizzled<Shape::kRowBytes>(min(8 * j + lane % 8, tokens - 1), 4 * half + lane / 8);
          inputs[j] = load_matrices(ring_address + stage_at + Shape::kWeightBytes + tile * kTokenBytes + at);
        }
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          const bool second = i >= kStrips;
          const uint4 weights = readers[i % kStrips].operand(2 * half + second);
#pragma unroll
          for (int j = 0; j < kTokenTiles; ++j) {
            multiply_add(sums[i % kStrips][j], weights, second ? inputs[j].z : inputs[j].x,
                         second ? inputs[j].w : inputs[j].y);
          }
        }
      }
    }
    __syncwarp();
    if (const int next = first + kStages * kRun; next < tiles.end) {
      fetch_weights(next, stage_at);
      fetch_tokens(next, stage_at);
    }
    commit_copies();
    stage_at = stage_at + stage_bytes == ring_bytes ? 0 : stage_at + stage_bytes;
  }

  static_assert(kStrips * kTokenTiles * kWarp * sizeof(float4) <= 2 * Shape::kWeightBytes);
#pragma unroll
  for (int i = 0; i < kStrips * kTokenTiles; ++i)
    reinterpret_cast<float4*>(ring)[i * kWarp + lane] = sums[i / kTokenTiles][i % kTokenTiles];
  __syncthreads();
  if (!finishes) return;
  float4 total = {};
#pragma unroll
  for (int other = 0; other < kWarps; ++other)
    total += reinterpret_cast<const float4*>(shared + other * ring_bytes)[threadIdx.x];
  if (!of_cluster.add(total)) return;
  output.write(args, own_rows[0], before[0], total.x, total.z);
  output.write(args, own_rows[1], before[1], total.y, total.w);
}

// Every block reads all its tokens' inputs, so a narrow layer is better cut along K: in two or four, while all blocks
// still run at once and each warp has two tiles.
inline int split_bits(const Queue& queue, const GemmArgs& args, int strips, int tokens) {
  if (!queue.overlaps || args.routes.tiles != nullptr) return 0;
  const int blocks = ceil_div(args.outputs, strips * kStripRows) * ceil_div(args.rows, tokens);
  const int max_blocks = tokens > 8 ? queue.multiprocessors : queue.multiprocessors * 3 / 4;
  int bits = 0;
  while (bits < 2 && blocks << bits <= max_blocks && args.layout.tiles >> bits >= 32) ++bits;
  return bits;
}

template <typename Reader, int kStrips, int kRun, int kTokens>
cudaError_t launch_few_rows(const Queue& queue, const GemmArgs& args) {
  using Shape = FewRows<Reader, kStrips, kRun, kTokens>;
  const int bits = split_bits(queue, args, kStrips, kTokens);
  const int splits = 1 << bits;
  dim3 grid = BlockWork::grid(args, kTokens, kStrips);
  grid.x *= splits;
  // Fewer blocks than multiprocessors would crowd onto those that the last kernel leaves first.
  const bool spreads = kTokens == 8 && queue.overlaps && args.routes.tiles == nullptr && splits == 1 &&
                       grid.x * grid.y <= queue.multiprocessors;
  const int bytes = Shape::kWarps * Shape::ring_bytes(args, bits) + Shape::Total::shared_bytes(splits);
  return launch_in_clusters(queue, gemm_few_rows<Reader, kStrips, kRun, kTokens>, grid, splits, Shape::kWarps * kWarp,
                            std::max(bytes, spreads ? kLoneBlockBytes : 0), args, bits);
}

}  // namespace nybble::cuda
