// Attention over a latent cache of 576 channels on Hopper's wgmma.
//
// The queries of a sequence are numbered [token][head], and a block takes 64. They and each run of 64 keys lie in
// shared memory as [64 channels][row] in swizzled rows, which one warpgroup fills. The sums need the registers of both
// others, so each scores half of a run's keys, and then weighs its own channels of all. Threads at the same place in
// the two have the same queries, and trade their highest scores and their weights. Runs are taken in order from key 0,
// so a query's bits do not depend on how its prompt was cut.
//
// This is MLA's absorbed form. All 64 queries share each key that is read, so the tensor cores bound a prompt.

#include "backends/cuda/device/ring.cuh"
#include "backends/cuda/device/warpgroup_softmax.cuh"
#include "backends/cuda/device/wgmma.cuh"

namespace nybble::cuda {
namespace {

constexpr int kRows = 64;  // queries of a block, or keys of a run
constexpr int kPanels = kWidestLatent / kLatentSlice;
constexpr int kPanelBytes = 128 * kRows;
constexpr int kFirstPanels = 5;  // that the first warpgroup weighs

struct MlaRing {
  static constexpr int kStages = 2;
  static constexpr int kStageBytes = kPanels * kPanelBytes;
  static constexpr int kQueriesAt = kStages * kStageBytes;
  static constexpr int kWeightsAt = kQueriesAt + kStageBytes;  // [16 keys][thread of a warpgroup]
  static constexpr int kTradedAt = kWeightsAt + kRows / 16 * kWarpgroup * sizeof(uint4);
  static constexpr int kBarriersAt = kTradedAt + 2 * kWarpgroup * sizeof(float2);
};

struct Queries {
  SequenceSpan span;
  Range own;
  int keys;

  // A tile of the step has as many blocks as there are heads, the last ones first. A single row needs fewer.
  NYBBLE_DEVICE Queries(const AttentionArgs& args, int first_tile, int of_a_tile) {
    const QueryTile tile = args.step.tiles[first_tile + blockIdx.x / of_a_tile];
    span = args.step.sequences[tile.sequence];
    own.begin = tile.first * args.shape.heads + (of_a_tile - 1 - blockIdx.x % of_a_tile) * kRows;
    own.end = min(own.begin + kRows, span.rows * args.shape.heads);
    keys = span.first_position + ceil_div(own.end, args.shape.heads);
  }
};

// Rows from `count` on become zeros: they may hold NaN, which a weight of zero would not cancel.
NYBBLE_DEVICE void copy_rows(uint32_t to, int count, const auto& row_at) {
#pragma unroll
  for (int first = 0; first < kRows; first += kWarpgroup / 8) {
    const int row = first + threadIdx.x / 8;
    const uint16_t* from = row_at(min(row, count - 1)) + threadIdx.x % 8 * 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_async(to + panel * kPanelBytes + swizzled<128>(row, threadIdx.x % 8), from + panel * kLatentSlice,
                 row < count ? 16 : 0);
    }
  }
}

NYBBLE_DEVICE void fill_ring(const AttentionArgs& args, const Queries& queries, RingCursor<MlaRing> ring) {
  copy_rows(ring.base + MlaRing::kQueriesAt, queries.own.size(),
            [&](int row) { return query_at(args, queries.span.first_row, queries.own.begin + row); });
#pragma unroll 1
  for (int first = 0; first < queries.keys; first += kRows, ring.advance()) {
    ring.wait_until_emptied();
    copy_rows(ring.data(), queries.keys - first, [&](int row) {
      return page_at<uint16_t>(args, queries.span, (first + row) / kPageTokens, 0) + row % kPageTokens * kWidestLatent;
    });
    arrive_after_copies(ring.filled());
  }
  commit_copies();
  wait_for_copies<0>();
}

// Waits for the warp at the same place in the other warpgroup.
NYBBLE_DEVICE void meet_partner(int thread) { asm volatile("bar.sync %0, 64;" ::"r"(1 + thread / kWarp) : "memory"); }

// The partners must meet between two trades.
NYBBLE_DEVICE float2 trade(uint8_t* shared, int half, int thread, float2 own) {
  auto* traded = reinterpret_cast<float2*>(shared + MlaRing::kTradedAt) + thread;
  traded[half * kWarpgroup] = own;
  meet_partner(thread);
  return traded[(1 - half) * kWarpgroup];
}

template <int kOwnPanels>
NYBBLE_DEVICE void add_values(float4 (&sums)[8 * kOwnPanels], const uint4& weights, uint32_t values) {
  const auto add = [&](auto& part, int panel) {
    multiply_add_async<Element::kBF16, Sums::kKept, /*kTransposed=*/true>(
        part, weights, swizzled_rows(values, kPanelBytes) + panel * kPanelBytes / 16);
  };
#pragma unroll
  for (int panel = 0; panel + 1 < kOwnPanels; panel += 2) add(reinterpret_cast<float4(&)[16]>(sums[8 * panel]), panel);
  if constexpr (kOwnPanels % 2 != 0) add(reinterpret_cast<float4(&)[8]>(sums[8 * (kOwnPanels - 1)]), kOwnPanels - 1);
}

template <int kHalf>
NYBBLE_DEVICE void attend(const AttentionArgs& args, const Queries& queries, uint8_t* shared, RingCursor<MlaRing> ring,
                          int thread) {
  constexpr int kOwnPanels = kHalf == 0 ? kFirstPanels : kPanels - kFirstPanels;
  constexpr int kOwnKeys = kRows / 2;
  const int lane = thread % kWarp;
  const int own = queries.own.begin + thread / kWarp * 16 + lane / 4;
  const auto token_of = [&](int query) { return min(own + 8 * query, queries.own.end - 1) / args.shape.heads; };
  const int positions[2] = {queries.span.first_position + token_of(0), queries.span.first_position + token_of(1)};
  const float scale = args.score_scale * kLog2E;
  auto* all_weights = reinterpret_cast<uint4*>(shared + MlaRing::kWeightsAt) + thread;
  AttentionWarp<uint16_t, kOwnPanels * kLatentSlice> state;
#pragma unroll 1
  for (int first = kHalf * kOwnKeys; first < queries.keys + kHalf * kOwnKeys; first += kRows, ring.advance()) {
    const uint64_t query_rows = swizzled_rows(ring.base + MlaRing::kQueriesAt);
    const uint64_t key_rows = swizzled_rows(ring.data() + kHalf * kOwnKeys * 128);
    float4 scores[kOwnKeys / 8];
    ring.wait_until_filled();
    fence_for_async_units();  // shows wgmma what cp.async wrote
    wgmma_fence();
    multiply_shared_async<Sums::kAnew>(scores, query_rows, key_rows);
#pragma unroll
    for (int i = 1; i < 4 * kPanels; ++i) {
      const int offset = i / 4 * kPanelBytes / 16 + i % 4 * 2;
      multiply_shared_async(scores, query_rows + offset, key_rows + offset);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);

    if (__any_sync(kAllLanes, first + kOwnKeys > positions[0] + 1))
      hide_keys(args, scores, positions, first + lane % 4 * 2);
    const float2 own_top = highest_scores(scores, scale);
    const float2 other_top = trade(shared, kHalf, thread, own_top);
    uint4 weights[kRows / 16];
    auto& own_weights = reinterpret_cast<uint4(&)[kOwnKeys / 16]>(weights[kHalf * kOwnKeys / 16]);
    const float2 top = {fmaxf(own_top.x, other_top.x), fmaxf(own_top.y, other_top.y)};
    make_operand(state, scores, exponentiate(state, scores, scale, top, {true, true}), own_weights);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      if (i / (kOwnKeys / 16) == kHalf) all_weights[i * kWarpgroup] = weights[i];
    }
    meet_partner(thread);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      if (i / (kOwnKeys / 16) != kHalf) weights[i] = all_weights[i * kWarpgroup];
    }

    pin(weights);
    pin(state.sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i)
      add_values<kOwnPanels>(state.sums, weights[i], ring.data() + kHalf * kFirstPanels * kPanelBytes + i * 16 * 128);
    wgmma_commit();
    wgmma_wait<0>();
    pin(state.sums);
    if (lane == 0) arrive(ring.emptied());
  }

  let_next_kernel_start();
  const float2 other_total = trade(shared, kHalf, thread, {state.total[0], state.total[1]});
  state.total[0] += other_total.x;
  state.total[1] += other_total.y;
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    state.write(args, query, own + 8 * query < queries.own.end, queries.span.first_row + token_of(query),
                (own + 8 * query) % args.shape.heads, kHalf * kFirstPanels * kLatentSlice, lane);
  }
}

__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attend_mla_warpgroups(const __grid_constant__ AttentionArgs args, int first_tile, int of_a_tile) {
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  const auto ring = RingCursor<MlaRing>::start(ring_memory, kWarpgroup, 2 * kWarpgroup / kWarp);
  const Queries queries(args, first_tile, of_a_tile);
  wait_for_last_kernel();
  if (queries.own.size() <= 0) return;
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    shrink_registers<40>();
    return fill_ring(args, queries, ring);
  }
  grow_registers<232>();
  const int thread = threadIdx.x % kWarpgroup;
  warpgroup == 1 ? attend<0>(args, queries, ring_memory, ring, thread)
                 : attend<1>(args, queries, ring_memory, ring, thread);
}

// `tiles` of the step, each of up to `rows` rows.
cudaError_t launch_tiles(const Queue& queue, const AttentionArgs& args, Range tiles, int rows) {
  if (tiles.size() == 0) return cudaSuccess;
  const int of_a_tile = ceil_div(rows * args.shape.heads, kRows);
  return launch(queue, attend_mla_warpgroups, tiles.size() * of_a_tile, 3 * kWarpgroup,
                MlaRing::kBarriersAt + 16 * MlaRing::kStages, args, tiles.begin, of_a_tile);
}

}  // namespace

cudaError_t launch_mla_warpgroups(const Queue& queue, const AttentionArgs& args) {
  const cudaError_t status = launch_tiles(queue, args, {0, args.step.query_tiles}, kQueryTileRows);
  if (status != cudaSuccess || args.step.decoding == 0) return status;
  // Few tokens are better split by keys.
  if (!queue.batch_invariant && args.step.decoding < queue.multiprocessors / 4) return launch_mla_decode(queue, args);
  return launch_tiles(queue, args, {args.step.query_tiles, args.step.query_tiles + args.step.decoding}, 1);
}

}  // namespace nybble::cuda
