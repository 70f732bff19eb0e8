// Paged attention on Hopper's wgmma.
//
// The queries of a sequence that share a KV head are numbered [token][head], and a block takes bundle after bundle of
// 128. One warpgroup streams their keys and values through a ring, a run of 128 at a time. A stage is the keys or the
// values of a run, as [64 channels][token] in swizzled rows. The other two warpgroups take 64 queries each, so the
// softmax of one runs beside the products of the other. Runs start at multiples of 128 and are taken in order, so a
// query's bits depend neither on its bundle nor on how its prompt was cut.
//
// With an index, a run is a block. A bundle takes those that any of its tokens keeps, and hides the others from each.
//
// Under batch invariance single tokens come here too. Their blocks are half as large, with the queries in one warp, and
// several may share out a token's segments.
//
// The tensor cores and the softmax beside them bound a prompt, as in FlashAttention-3.

#include "backends/cuda/device/ring.cuh"
#include "backends/cuda/device/warpgroup_softmax.cuh"
#include "backends/cuda/device/wgmma.cuh"

namespace nybble::cuda {
namespace {

constexpr int kBundleQueries = 128;
constexpr int kPanelBytes = 128 * kRunKeys;

template <int kHeadChannels, bool kForOneToken, bool kWithIndex>
struct KvRing {
  static constexpr int kChannels = kHeadChannels;
  static constexpr bool kOneToken = kForOneToken;
  static constexpr bool kSparse = kWithIndex;
  static constexpr int kWarps = kOneToken ? 4 : 8;  // that multiply
  static constexpr int kQueryThreads = (kOneToken ? 1 : kWarps) * kWarp;
  static constexpr int kStageBytes = kChannels / 64 * kPanelBytes;
  // After the ring come the queries' operands, [16 channels][thread], and the earlier segments' sums, [8
  // channels][thread].
  static constexpr int kQueriesAt = (kOneToken ? 96 : 128) * 1024;
  static constexpr int kStages = kQueriesAt / kStageBytes;
  static constexpr int kParkedAt = kQueriesAt + kChannels * kQueryThreads;
  static constexpr int kBarriersAt = kParkedAt + 2 * kChannels * kQueryThreads;
  using State = AttentionWarp<uint16_t, kChannels>;
};

// How the bundles of a launch are numbered: [share][query tile][bundle][KV head].
struct Bundles {
  int group;  // heads of one GQA group
  int first_tile;
  int of_a_tile;
  int of_a_share;
  int shares;  // blocks that take turns at a bundle's segments
  bool in_segments;
};

struct Bundle {
  SequenceSpan span;
  int kv_head;
  Range queries;
  Range rows;
  Range keys;
  Range segments = {0, 1};
  int first_segment;  // of this share

  NYBBLE_DEVICE Bundle(const AttentionArgs& args, const Bundles& bundles, int index) {
    const int place = index % bundles.of_a_share / args.shape.kv_heads;
    const QueryTile tile = args.step.tiles[bundles.first_tile + place / bundles.of_a_tile];
    span = args.step.sequences[tile.sequence];
    kv_head = index % args.shape.kv_heads;
    // A tile has the bundles that start in it.
    queries.begin = round_up(tile.first * bundles.group, kBundleQueries) + place % bundles.of_a_tile * kBundleQueries;
    const bool in_tile = queries.begin < (tile.first + kQueryTileRows) * bundles.group;
    queries.end = in_tile ? min(queries.begin + kBundleQueries, span.rows * bundles.group) : 0;
    rows = {span.first_row + queries.begin / bundles.group, span.first_row + ceil_div(queries.end, bundles.group)};
    keys = {args.shape.first_visible(position_of(span, rows.begin)), position_of(span, rows.end)};
    if (bundles.in_segments) segments = {segment_of(keys.begin), segment_of(keys.end - 1) + 1};
    first_segment = segments.begin + index / bundles.of_a_share;
  }

  NYBBLE_DEVICE bool empty() const { return queries.end <= queries.begin || first_segment >= segments.end; }

  // From the start of its first run.
  NYBBLE_DEVICE Range keys_of(int segment) const {
    return {max(segment_start(segment), keys.begin / kRunKeys * kRunKeys),
            segment + 1 == segments.end ? keys.end : segment_start(segment + 1)};
  }
};

// A bit for each block from 32 * `word` on that one of the rows keeps. `kLanes` neighbouring lanes share the search.
template <int kLanes>
NYBBLE_DEVICE uint32_t kept_bits(const AttentionArgs& args, Range rows, int kv_head, int word) {
  uint32_t bits = 0;
#pragma unroll 4
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int place = threadIdx.x % kLanes; place < args.shape.index.kept_blocks; place += kLanes) {
      const int block = kept_blocks_at(args, row, kv_head)[place];
      if (block >> 5 == word) bits |= 1U << block % 32;
    }
  }
  return reduce_lanes(bits, kLanes, [](uint32_t a, uint32_t b) { return a | b; });
}

// Calls `action` with the first key of each run of a segment that the bundle needs. A whole warp calls this. With an
// index, `enter` learns of each word of kept_bits() before its runs.
template <bool kSparse>
NYBBLE_DEVICE void for_each_run(const AttentionArgs& args, const Bundle& bundle, int segment, const auto& enter,
                                const auto& action) {
  const Range keys = bundle.keys_of(segment);
  uint32_t needed = 0;
#pragma unroll 1
  for (uint32_t run = keys.begin / kRunKeys; run * kRunKeys < keys.end; ++run) {
    if (kSparse && (run % 32 == 0 || run * kRunKeys == keys.begin)) {
      needed = kept_bits<kWarp>(args, bundle.rows, bundle.kv_head, run / 32);
      enter(run / 32);
    }
    if (!kSparse || (needed >> run % 32 & 1) != 0) action(static_cast<int>(run * kRunKeys));
  }
}

template <bool kSparse>
NYBBLE_DEVICE void for_own_runs(const AttentionArgs& args, const Bundle& bundle, int shares, const auto& action) {
#pragma unroll 1
  for (int segment = bundle.first_segment; segment < bundle.segments.end; segment += shares)
    for_each_run<kSparse>(args, bundle, segment, [](int) {}, action);
}

// The longest bundles come first, so blocks take each round of them in the opposite order to the last.
NYBBLE_DEVICE void for_own_bundles(const AttentionArgs& args, const Bundles& bundles, const auto& action) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    const int index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= bundles.shares * bundles.of_a_share) return;
    if (const Bundle bundle(args, bundles, index); !bundle.empty()) action(bundle);
  }
}

template <typename Shape>
NYBBLE_DEVICE void fill_ring(const AttentionArgs& args, const Bundles& bundles, const Bundle& bundle,
                             RingCursor<Shape>& ring) {
  constexpr int kChannels = Shape::kChannels;
  constexpr int kChunks = kChannels / 8;
  constexpr int kRowsAtOnce = kWarpgroup / kChunks;
  const int own_row = threadIdx.x / kChunks;
  const uint32_t own_place = threadIdx.x % kChunks / 8 * kPanelBytes + swizzled<128>(own_row, threadIdx.x % 8);
  const Range pages = {bundle.keys.begin / kPageTokens, ceil_div(bundle.keys.end, kPageTokens)};
  for_own_runs<Shape::kSparse>(args, bundle, bundles.shares, [&](int first) {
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
  });
}

// `positions` are those of the lane's two queries.
template <typename Shape>
NYBBLE_DEVICE void attend_keys(const AttentionArgs& args, const Bundle& bundle, int segment, const int (&positions)[2],
                               RingCursor<Shape>& ring, typename Shape::State& state, int thread) {
  constexpr int kChannels = Shape::kChannels;
  const int lane = thread % kWarp;
  uint32_t own_bits[2] = {};
  const auto enter = [&](int word) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const int row = bundle.span.first_row + positions[query] - bundle.span.first_position;
      own_bits[query] = kept_bits<4>(args, {row, row + 1}, bundle.kv_head, word);
    }
  };
  for_each_run<Shape::kSparse>(args, bundle, segment, enter, [&](int first) {
    const auto keeps = [&](int query) {
      return !Shape::kSparse || (own_bits[query] >> first / kRunKeys % 32 & 1) != 0;
    };
    // ptxas 13.0 overwrites an operand of wgmma that stays in registers from one turn of a loop to the next.
#pragma unroll
    for (int i = 0; i < kChannels / 16; ++i) {
      state.queries[i] = !Shape::kOneToken || thread < Shape::kQueryThreads
                             ? load_shared(ring.base + Shape::kQueriesAt + 16 * (i * Shape::kQueryThreads + thread))
                             : uint4{};
    }
    float4 scores[kRunKeys / 8];
    ring.wait_until_filled();
    pin(state.queries);
    wgmma_fence();
    multiply_add_async<Element::kBF16, Sums::kAnew>(scores, state.queries[0], swizzled_rows(ring.data()));
#pragma unroll
    for (int i = 1; i < kChannels / 16; ++i)
      multiply_add_async(scores, state.queries[i], swizzled_rows(ring.data()) + (i / 4 * kPanelBytes / 16 + i % 4 * 2));
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
    if (lane == 0) arrive(ring.emptied());
    ring.advance();

    if (__any_sync(kAllLanes, first + kRunKeys > positions[0] + 1 || first < args.shape.first_visible(positions[1])))
      hide_keys(args, scores, positions, first + lane % 4 * 2);
    const float scale = args.score_scale * kLog2E;
    uint4 weights[kRunKeys / 16];
    weigh_scores(state, scores, scale, highest_scores(scores, scale), {keeps(0), keeps(1)}, weights);

    ring.wait_until_filled();
    pin(weights);
    pin(state.sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRunKeys / 16; ++i) {
      multiply_add_async<Element::kBF16, Sums::kKept, /*kTransposed=*/true>(
          state.sums, weights[i], swizzled_rows(ring.data(), kPanelBytes) + i * 128);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(state.sums);
    if (lane == 0) arrive(ring.emptied());
    ring.advance();
  });
}

// The result of a bundle's earlier segments, with its sums in shared memory.
template <typename Shape>
class ParkedResult {
 public:
  NYBBLE_DEVICE ParkedResult(uint8_t* shared, int thread)
      : sums_(reinterpret_cast<float4*>(shared + Shape::kParkedAt) + thread) {}

  NYBBLE_DEVICE void keep(const typename Shape::State& state) {
    highest_ = {state.highest[0], state.highest[1]};
    total_ = {state.whole_total(0), state.whole_total(1)};
#pragma unroll
    for (int i = 0; i < Shape::kChannels / 8; ++i) sums_[i * Shape::kQueryThreads] = state.sums[i];
  }

  NYBBLE_DEVICE void merge_into(typename Shape::State& state, int lane) const {
    const Merger upper(highest_.x, state.highest[0]);
    const Merger lower(highest_.y, state.highest[1]);
    const float2 total = {upper(total_.x, state.whole_total(0)), lower(total_.y, state.whole_total(1))};
    state.highest[0] = upper.highest;
    state.highest[1] = lower.highest;
    state.total[0] = lane % 4 == 0 ? total.x : 0;
    state.total[1] = lane % 4 == 0 ? total.y : 0;
#pragma unroll
    for (int i = 0; i < Shape::kChannels / 8; ++i) {
      const float4 earlier = sums_[i * Shape::kQueryThreads];
      float4& sum = state.sums[i];
      sum = {upper(earlier.x, sum.x), upper(earlier.y, sum.y), lower(earlier.z, sum.z), lower(earlier.w, sum.w)};
    }
  }

 private:
  float4* sums_;
  float2 highest_;
  float2 total_;
};

// arrives_last() for the one warpgroup that multiplies.
NYBBLE_DEVICE bool warpgroup_arrives_last(uint32_t* arrivals, uint32_t blocks, int thread) {
  __threadfence();
  __syncwarp();
  uint32_t last = thread == 0 && atomicInc(arrivals, blocks - 1) == blocks - 1;
  asm volatile(
      "{\n.reg .pred own, any;\nsetp.ne.u32 own, %0, 0;\nbar.red.or.pred any, 1, 128, own;\nselp.u32 %0, 1, 0, any;\n}"
      : "+r"(last)::"memory");
  if (last != 0) __threadfence();
  return last != 0;
}

template <typename Shape>
NYBBLE_DEVICE void attend_bundle(const AttentionArgs& args, const Bundles& bundles, const Bundle& bundle,
                                 uint8_t* shared, RingCursor<Shape>& ring, int thread) {
  constexpr int kChannels = Shape::kChannels;
  const int group = bundles.group;
  const int lane = thread % kWarp;
  const int own = bundle.queries.begin + thread / kWarp * 16 + lane / 4;
  const bool has_queries = !Shape::kOneToken || thread < Shape::kQueryThreads;
  // Queries past the end repeat the last one, and are not written.
  const auto token_of = [&](int query) { return min(own + 8 * query, bundle.queries.end - 1) / group; };
  const auto row_of = [&](int query) { return bundle.span.first_row + token_of(query); };
  const auto head_of = [&](int query) { return bundle.kv_head * group + (own + 8 * query) % group; };
  const int positions[2] = {bundle.span.first_position + token_of(0), bundle.span.first_position + token_of(1)};
  wait_for_last_kernel();
  if (has_queries) {
    typename Shape::State state;
    state.load_queries(query_at(args, row_of(0), head_of(0)), query_at(args, row_of(1), head_of(1)), lane);
#pragma unroll
    for (int i = 0; i < kChannels / 16; ++i)
      store_shared(ring.base + Shape::kQueriesAt + 16 * (i * Shape::kQueryThreads + thread), state.queries[i]);
  }

  const int blocks = Shape::kOneToken ? min(bundles.shares, bundle.segments.size()) : 1;
  const int unit = blocks > 1 ? blockIdx.x % bundles.of_a_share : 0;
  const int segment_floats = group * partial_floats(kChannels);
  float* partials = args.partials + unit * args.max_segments * segment_floats;
  ParkedResult<Shape> earlier(shared, thread);
#pragma unroll 1
  for (int segment = bundle.first_segment; segment < bundle.segments.end; segment += blocks) {
    typename Shape::State state;
    attend_keys(args, bundle, segment, positions, ring, state, thread);
    if (!has_queries) continue;
    if (blocks == 1 && segment > bundle.segments.begin) earlier.merge_into(state, lane);
    if (blocks == 1 && segment + 1 < bundle.segments.end) {
      earlier.keep(state);
      continue;
    }
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const bool wanted = own + 8 * query < bundle.queries.end;
      if (blocks == 1) {
        state.write(args, query, wanted, row_of(query), head_of(query), 0, lane);
      } else {
        state.write_partial(query, wanted,
                            partials + segment * segment_floats + (own + 8 * query) * partial_floats(kChannels), 0,
                            kChannels, lane);
      }
    }
  }
  if constexpr (Shape::kOneToken) {
    if (blocks == 1 || !warpgroup_arrives_last(args.arrivals + unit, blocks, thread)) return;
#pragma unroll 1
    for (int i = 4 * thread; i < group * kChannels; i += 4 * kWarpgroup) {
      const float* first =
          partials + bundle.segments.begin * segment_floats + i / kChannels * partial_floats(kChannels);
      Partial(first, i % kChannels, kChannels, bundle.segments.size(), segment_floats)
          .write(args, bundle.span.first_row, bundle.kv_head * group + i / kChannels, i % kChannels);
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kWarpgroup + Shape::kWarps * kWarp, Shape::kOneToken ? 2 : 1)
    attend_warpgroups(const __grid_constant__ AttentionArgs args, const __grid_constant__ Bundles bundles) {
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  auto ring = RingCursor<Shape>::start(ring_memory, kWarpgroup, Shape::kWarps);
  let_next_kernel_start();
  if (Shape::kSparse) wait_for_last_kernel();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - kWarpgroup / kWarp;
  if (warp < 0) {
    shrink_registers<Shape::kOneToken ? 56 : 72>();
    for_own_bundles(args, bundles, [&](const Bundle& bundle) { fill_ring(args, bundles, bundle, ring); });
    commit_copies();
    wait_for_copies<0>();
  } else {
    grow_registers<Shape::kOneToken ? 200 : 216>();
    const int lane = threadIdx.x % kWarp;
    for_own_bundles(args, bundles, [&](const Bundle& bundle) {
      if (Shape::kOneToken || warp < 4 || bundle.queries.size() > kBundleQueries / 2) {
        attend_bundle(args, bundles, bundle, ring_memory, ring, warp * kWarp + lane);
      } else {
        for_own_runs<Shape::kSparse>(args, bundle, 1, [&](int) {
          for (int part = 0; part < 2; ++part, ring.advance()) {
            ring.wait_until_filled();
            __syncwarp();
            if (lane == 0) arrive(ring.emptied());
          }
        });
      }
    });
  }
}

// `tiles` of the step, each of up to `rows` rows. Some block of the grid always has work, and waits for the last
// kernel.
template <bool kOneToken>
cudaError_t launch_bundles(const Queue& queue, const AttentionArgs& args, Range tiles, int rows) {
  if (tiles.size() == 0) return cudaSuccess;
  const int group = args.shape.heads / args.shape.kv_heads;
  const int of_a_tile = ceil_div(rows * group, kBundleQueries);
  const int count = tiles.size() * of_a_tile * args.shape.kv_heads;
  const int max_blocks = kOneToken ? partial_blocks(queue) : queue.multiprocessors;
  // A short window has too few keys to share out.
  const bool short_window = args.shape.window > 0 && args.shape.window <= 2 * kRunKeys;
  const int shares = kOneToken && !short_window ? std::clamp(max_blocks / count, 1, args.max_segments) : 1;
  const Bundles bundles{group, tiles.begin, of_a_tile, count, shares, queue.batch_invariant};
  const auto launch_shape = [&]<typename Shape>(Shape) {
    return launch(queue, attend_warpgroups<Shape>, std::min(shares * count, max_blocks),
                  kWarpgroup + Shape::kWarps * kWarp, Shape::kBarriersAt + 16 * Shape::kStages, args, bundles);
  };
  if (args.shape.index.dim > 0) return launch_shape(KvRing<128, kOneToken, true>{});
  return args.channels == 64 ? launch_shape(KvRing<64, kOneToken, false>{})
                             : launch_shape(KvRing<128, kOneToken, false>{});
}

}  // namespace

cudaError_t launch_warpgroup_attention(const Queue& queue, const AttentionArgs& args) {
  const cudaError_t status = launch_bundles<false>(queue, args, {0, args.step.query_tiles}, kQueryTileRows);
  if (status != cudaSuccess || args.step.decoding == 0) return status;
  if (!queue.batch_invariant) return launch_decode_attention(queue, args);
  const Range tiles = {args.step.query_tiles, args.step.query_tiles + args.step.decoding};
  return (args.shape.heads <= kHeadsInTile * args.shape.kv_heads ? launch_bundles<true>
                                                                 : launch_bundles<false>)(queue, args, tiles, 1);
}

}  // namespace nybble::cuda
