// Paged attention on Hopper's wgmma.
//
// The queries of a sequence that share a KV head are numbered [token][head], and a block takes bundle after bundle of
// 128. One warpgroup streams their keys and values through a ring, a run of 128 at a time. A stage is the keys or the
// values of a run, as [64 channels][token] in swizzled rows. The other two warpgroups take 64 queries each, so the
// softmax of one runs beside the products of the other. Runs start at multiples of 128 and are taken in order, so a
// query's bits depend neither on its bundle nor on how its prompt was cut.

#include "backends/cuda/device/attention_warp.cuh"
#include "backends/cuda/device/ring.cuh"
#include "backends/cuda/device/wgmma.cuh"

namespace nybble::cuda {
namespace {

constexpr int kBundleQueries = 128;
constexpr int kRunKeys = 128;
constexpr int kPanelBytes = 128 * kRunKeys;

template <int kChannels>
struct KvRing {
  static constexpr int kStageBytes = kChannels / 64 * kPanelBytes;
  // After the ring come the queries' operands, [16 channels][thread].
  static constexpr int kQueriesAt = 192 * 1024;
  static constexpr int kStages = kQueriesAt / kStageBytes;
  static constexpr int kBarriersAt = kQueriesAt + 2 * kBundleQueries * kChannels;
};

// How the bundles of a step are numbered: [query tile][bundle][KV head], then the same for single rows.
struct Bundles {
  int group;  // heads that share a KV head
  int of_a_tile;
  int of_a_row;
  int of_all_tiles;
  int count;
};

struct Bundle {
  SequenceSpan span;
  int kv_head;
  Range queries;
  Range keys;

  NYBBLE_DEVICE Bundle(const AttentionArgs& args, const Bundles& bundles, int index) {
    const bool single = index >= bundles.of_all_tiles;
    const int place = (single ? index - bundles.of_all_tiles : index) / args.shape.kv_heads;
    const int each = single ? bundles.of_a_row : bundles.of_a_tile;
    const QueryTile tile = args.step.tiles[(single ? args.step.query_tiles : 0) + place / each];
    span = args.step.sequences[tile.sequence];
    kv_head = index % args.shape.kv_heads;
    // A tile has the bundles that start in it.
    queries.begin = round_up(tile.first * bundles.group, kBundleQueries) + place % each * kBundleQueries;
    const bool in_tile = queries.begin < (tile.first + kQueryTileRows) * bundles.group;
    queries.end = in_tile ? min(queries.begin + kBundleQueries, span.rows * bundles.group) : 0;
    keys = {first_visible(args, span.first_position + queries.begin / bundles.group),
            span.first_position + ceil_div(queries.end, bundles.group)};
  }

  NYBBLE_DEVICE bool empty() const { return queries.end <= queries.begin; }
  NYBBLE_DEVICE int first_run() const { return keys.begin / kRunKeys * kRunKeys; }
};

// The longest bundles come first, so blocks take each round of them in the opposite order to the last.
NYBBLE_DEVICE int bundle_in_round(int round) {
  return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

template <int kChannels>
NYBBLE_DEVICE void fill_ring(const AttentionArgs& args, const Bundles& bundles, RingCursor<KvRing<kChannels>> ring) {
  constexpr int kChunks = kChannels / 8;
  constexpr int kRowsAtOnce = kWarpgroup / kChunks;
  const int own_row = threadIdx.x / kChunks;
  const uint32_t own_place = threadIdx.x % kChunks / 8 * kPanelBytes + swizzled<128>(own_row, threadIdx.x % 8);
  for (int round = 0; bundle_in_round(round) < bundles.count; ++round) {
    const Bundle bundle(args, bundles, bundle_in_round(round));
    if (bundle.empty()) continue;
    const Range pages = {bundle.keys.begin / kPageTokens, ceil_div(bundle.keys.end, kPageTokens)};
#pragma unroll 1
    for (int first = bundle.first_run(); first < bundle.keys.end; first += kRunKeys) {
      const uint16_t* from[kRunKeys / kPageTokens];
#pragma unroll
      for (int i = 0; i < kRunKeys / kPageTokens; ++i) {
        const int page = max(pages.begin, min(first / kPageTokens + i, pages.end - 1));
        from[i] = page_at<uint16_t>(args, bundle.span, page, bundle.kv_head) + 8 * threadIdx.x;
      }
      if (first + kRunKeys > first_fresh_key(bundle.span)) wait_for_last_kernel();
#pragma unroll 1
      for (int part = 0; part < 2; ++part, ring.advance()) {
        ring.wait_until_emptied();
#pragma unroll
        for (int row = 0; row < kRunKeys; row += kRowsAtOnce) {
          // Other tokens become zeros: they may hold NaN, which a weight of zero would not cancel.
          const int key = first + row + own_row;
          copy_async(ring.data() + own_place + 128 * row,
                     from[row / kPageTokens] + (part * kPageTokens + row % kPageTokens) * kChannels,
                     key >= bundle.keys.begin && key < bundle.keys.end ? 16 : 0);
        }
        arrive_after_copies(ring.filled());
      }
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

NYBBLE_DEVICE float fast_exp2(float power) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
  return value;
}

// `visible` counts from the lane's first key of the run.
NYBBLE_DEVICE void hide_keys(float4 (&scores)[kRunKeys / 8], Range upper, Range lower) {
  const auto hide = [](float& score, int key, Range visible) {
    if (key < visible.begin || key >= visible.end) score = -INFINITY;
  };
#pragma unroll
  for (int i = 0; i < kRunKeys / 8; ++i) {
    hide(scores[i].x, 8 * i, upper);
    hide(scores[i].y, 8 * i + 1, upper);
    hide(scores[i].z, 8 * i, lower);
    hide(scores[i].w, 8 * i + 1, lower);
  }
}

// One step of the online softmax. `scale` is positive.
template <typename State>
NYBBLE_DEVICE void weigh_run(State& state, const float4 (&scores)[kRunKeys / 8], float scale,
                             uint4 (&weights)[kRunKeys / 16]) {
  float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
  for (const float4& score : scores) {
    top[0] = fmaxf(top[0], fmaxf(score.x, score.y));
    top[1] = fmaxf(top[1], fmaxf(score.z, score.w));
  }
  float shrink[2];
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    top[query] = fmaxf(state.highest[query], __fmul_rn(reduce_lanes(top[query], 4, Larger()), scale));
    shrink[query] = fast_exp2(state.highest[query] - top[query]);
    state.highest[query] = top[query];
    state.total[query] = __fmul_rn(state.total[query], shrink[query]);
  }
  const auto weigh = [&](int query, float even, float odd) {
    const float low = fast_exp2(fmaf(even, scale, -top[query]));
    const float high = fast_exp2(fmaf(odd, scale, -top[query]));
    state.total[query] += low + high;
    return make_pair(low, high);
  };
#pragma unroll
  for (int i = 0; i < kRunKeys / 16; ++i) {
    const float4& a = scores[2 * i];
    const float4& b = scores[2 * i + 1];
    weights[i] = {weigh(0, a.x, a.y), weigh(1, a.z, a.w), weigh(0, b.x, b.y), weigh(1, b.z, b.w)};
  }
#pragma unroll
  for (float4& sum : state.sums) sum = {sum.x * shrink[0], sum.y * shrink[0], sum.z * shrink[1], sum.w * shrink[1]};
}

template <int kChannels>
NYBBLE_DEVICE void attend_bundle(const AttentionArgs& args, const Bundle& bundle, int group,
                                 RingCursor<KvRing<kChannels>>& ring, int warp, int lane) {
  const int own = bundle.queries.begin + 16 * warp + lane / 4;
  // Queries past the end repeat the last one, and are not written.
  const auto token_of = [&](int query) { return min(own + 8 * query, bundle.queries.end - 1) / group; };
  const auto row_of = [&](int query) { return bundle.span.first_row + token_of(query); };
  const auto head_of = [&](int query) { return bundle.kv_head * group + (own + 8 * query) % group; };
  const int positions[2] = {bundle.span.first_position + token_of(0), bundle.span.first_position + token_of(1)};
  AttentionWarp<uint16_t, kChannels> state;
  wait_for_last_kernel();
  state.load_queries(query_at(args, row_of(0), head_of(0)), query_at(args, row_of(1), head_of(1)), lane);
  // ptxas 13.0 overwrites an operand of wgmma that stays in registers from one turn of a loop to the next.
  const uint32_t stash = ring.base + KvRing<kChannels>::kQueriesAt + 16 * (warp * kWarp + lane);
#pragma unroll
  for (int i = 0; i < kChannels / 16; ++i) store_shared(stash + i * 32 * kWarpgroup, state.queries[i]);
#pragma unroll 1
  for (int first = bundle.first_run(); first < bundle.keys.end; first += kRunKeys) {
#pragma unroll
    for (int i = 0; i < kChannels / 16; ++i) state.queries[i] = load_shared(stash + i * 32 * kWarpgroup);
    float4 scores[kRunKeys / 8];
    ring.wait_until_filled();
    fence_for_async_units();
    pin(state.queries);
    open_products();
    multiply_add_async<Element::kBF16, Sums::kAnew>(scores, state.queries[0], swizzled_rows(ring.data()));
#pragma unroll
    for (int i = 1; i < kChannels / 16; ++i)
      multiply_add_async(scores, state.queries[i], swizzled_rows(ring.data()) + (i / 4 * kPanelBytes / 16 + i % 4 * 2));
    commit_products();
    wait_for_products<0>();
    pin(scores);
    if (lane == 0) arrive(ring.emptied());
    ring.advance();

    if (__any_sync(kAllLanes, first + kRunKeys > positions[0] + 1 || first < first_visible(args, positions[1]))) {
      const auto visible = [&](int position) {
        return Range{first_visible(args, position) - first - lane % 4 * 2, position + 1 - first - lane % 4 * 2};
      };
      hide_keys(scores, visible(positions[0]), visible(positions[1]));
    }
    uint4 weights[kRunKeys / 16];
    weigh_run(state, scores, args.score_scale * kLog2E, weights);

    ring.wait_until_filled();
    fence_for_async_units();
    pin(weights);
    pin(state.sums);
    open_products();
#pragma unroll
    for (int i = 0; i < kRunKeys / 16; ++i) {
      multiply_add_async<Element::kBF16, Sums::kKept, /*kTransposed=*/true>(
          state.sums, weights[i], swizzled_rows(ring.data(), kPanelBytes) + i * 128);
    }
    commit_products();
    wait_for_products<0>();
    pin(state.sums);
    if (lane == 0) arrive(ring.emptied());
    ring.advance();
  }
#pragma unroll
  for (int query = 0; query < 2; ++query)
    state.write(args, query, own + 8 * query < bundle.queries.end, row_of(query), head_of(query), 0, lane);
}

template <int kChannels>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attend_warpgroups(const __grid_constant__ AttentionArgs args, const __grid_constant__ Bundles bundles) {
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  auto ring = RingCursor<KvRing<kChannels>>::start(ring_memory, kWarpgroup, 2 * kWarpgroup / kWarp);
  let_next_kernel_start();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - kWarpgroup / kWarp;
  if (warp < 0) {
    shrink_registers<72>();
    fill_ring(args, bundles, ring);
    wait_for_last_kernel();
  } else {
    grow_registers<216>();
    const int lane = threadIdx.x % kWarp;
    for (int round = 0; bundle_in_round(round) < bundles.count; ++round) {
      const Bundle bundle(args, bundles, bundle_in_round(round));
      if (bundle.empty()) continue;
      if (warp < 4 || bundle.queries.size() > kBundleQueries / 2) {
        attend_bundle(args, bundle, bundles.group, ring, warp, lane);
        continue;
      }
      for (int first = bundle.first_run(); first < round_up(bundle.keys.end, kRunKeys); first += kRunKeys / 2) {
        ring.wait_until_filled();
        __syncwarp();
        if (lane == 0) arrive(ring.emptied());
        ring.advance();
      }
    }
  }
}

template <int kChannels>
cudaError_t launch_bundles(const Queue& queue, const AttentionArgs& args, int single_rows) {
  const int group = args.shape.heads / args.shape.kv_heads;
  Bundles bundles{group, ceil_div(kQueryTileRows * group, kBundleQueries), ceil_div(group, kBundleQueries)};
  bundles.of_all_tiles = args.step.query_tiles * bundles.of_a_tile * args.shape.kv_heads;
  bundles.count = bundles.of_all_tiles + single_rows * bundles.of_a_row * args.shape.kv_heads;
  return launch(queue, attend_warpgroups<kChannels>, std::min(bundles.count, queue.multiprocessors), 3 * kWarpgroup,
                KvRing<kChannels>::kBarriersAt + 16 * KvRing<kChannels>::kStages, args, bundles);
}

}  // namespace

cudaError_t launch_warpgroup_attention(const Queue& queue, const AttentionArgs& args) {
  const int single_rows = queue.batch_invariant ? args.step.decoding : 0;
  cudaError_t status = cudaSuccess;
  if (args.step.query_tiles + single_rows > 0)
    status = (args.channels == 64 ? launch_bundles<64> : launch_bundles<128>)(queue, args, single_rows);
  return status != cudaSuccess || single_rows == args.step.decoding ? status : launch_decode_attention(queue, args);
}

}  // namespace nybble::cuda
