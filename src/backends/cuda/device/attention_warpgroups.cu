// Paged attention on Hopper's wgmma.
//
// The queries of a sequence that share a KV head are numbered [token][head], and a block takes bundle after bundle of
// them. One warpgroup streams their keys and values through a ring, a run at a time; a stage is the keys or the values
// of a run. TMA brings whole runs, and cp.async those at either end. The other warpgroups take 64 queries each, in the
// loop of flash_pipeline.cuh. The tensor cores bound it, but for heads of 64, whose exponentials take as long. Runs
// start at multiples of their length and are taken in order, so a query's bits depend neither on its bundle nor on how
// its prompt was cut.
//
// With an index, a run is a block. A bundle takes those that any of its tokens keeps, and hides the others from each.
//
// Under batch invariance single tokens come here too. Their blocks are half as large, with the queries in one warp, and
// several may share out a token's segments.

#include <climits>

#include "backends/cuda/device/flash_pipeline.cuh"
#include "backends/cuda/tensor_map.h"

namespace nybble::cuda {
namespace {

// The last two are for batch invariance.
enum class Use { kPrompts, kPromptsInSegments, kOneToken };

// Shared memory holds the queries, the ring, and the earlier segments' sums as [8 channels][thread].
template <int kHeadChannels, Use kUse, bool kWithIndex = false>
struct KvRing {
  static constexpr int kChannels = kHeadChannels;
  static constexpr int kKeyChannels = kHeadChannels;
  static constexpr bool kOneToken = kUse == Use::kOneToken;
  static constexpr bool kInSegments = kUse != Use::kPrompts;
  static constexpr bool kSparse = kWithIndex;
  // Warpgroups that multiply. With heads of 64, two would leave the tensor cores idle while both exponentiate.
  static constexpr int kGroups = kOneToken ? 1 : (kChannels == 64 && !kInSegments ? 3 : 2);
  static constexpr int kWarps = 4 * kGroups;
  static constexpr int kCopyingRegisters = kOneToken || kSparse ? 56 : (kGroups == 3 ? 32 : 40);
  static constexpr int kMultiplyingRegisters = kOneToken ? 200 : (kSparse ? 224 : (kGroups == 3 ? 160 : 232));
  static constexpr int kKeys = kChannels > 128 ? kRunKeys / 2 : kRunKeys;
  static constexpr int kPanelBytes = 128 * kKeys;
  static constexpr int kStageBytes = kChannels / 64 * kPanelBytes;
  // With one token only the first warp has queries. The others multiply whatever follows, and write nothing.
  static constexpr int kQueryThreads = (kOneToken ? 1 : kWarps) * kWarp;
  static constexpr int kQueryPanelBytes = 128 * kQueryThreads / 2;
  static constexpr int kRingAt = kChannels / 64 * kQueryPanelBytes;
  static constexpr int kParkedBytes = kInSegments ? 2 * kChannels * kQueryThreads : 0;
  static constexpr int kStages = std::min(8, ((kOneToken ? 112 : 226) * 1024 - kRingAt - kParkedBytes) / kStageBytes);
  static constexpr int kParkedAt = kRingAt + kStages * kStageBytes;
  static constexpr int kBarriersAt = kParkedAt + kParkedBytes - kRingAt;
  using State = AttentionWarp<uint16_t, kChannels>;
};

// How the bundles of a launch are numbered: [share][query tile][bundle][KV head].
struct Bundles {
  CUtensorMap cache;  // a row is the keys or the values of a token's head, and a box 64 channels of a page
  int group;          // heads of one GQA group
  int first_tile;
  int of_a_tile;
  int of_a_share;
  int shares;  // blocks that take turns at a bundle's segments
};

template <typename Shape>
struct Bundle {
  static constexpr int kBundleQueries = 64 * Shape::kGroups;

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
    keys = {args.shape.first_visible(position_of(span, rows.begin)), max(position_of(span, rows.end), open_keys(args))};
    if (Shape::kInSegments) segments = {segment_of(keys.begin), segment_of(keys.end - 1) + 1};
    first_segment = segments.begin + (Shape::kOneToken ? index / bundles.of_a_share : 0);
  }

  // The kernels that never meet such a span have no register to spare for it.
  NYBBLE_DEVICE int open_keys(const AttentionArgs& args) const {
    return Shape::kOneToken || Shape::kSparse ? INT_MIN : open_keys_of(args, span);
  }

  NYBBLE_DEVICE bool empty() const { return queries.end <= queries.begin || first_segment >= segments.end; }

  // From the start of its first run.
  NYBBLE_DEVICE Range keys_of(int segment) const {
    return {max(segment_start(segment), keys.begin / Shape::kKeys * Shape::kKeys),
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

// The runs of a segment that a bundle needs, in order. A whole warp goes through them.
template <typename Shape>
class Runs {
 public:
  NYBBLE_DEVICE Runs(const Bundle<Shape>& bundle, int segment)
      : first(bundle.keys_of(segment).begin - Shape::kKeys), end_(bundle.keys_of(segment).end) {}

  // Moves to the next, if there is one. With an index, `enter` learns of each word of kept_bits() before its runs.
  NYBBLE_DEVICE bool advance(const AttentionArgs& args, const Bundle<Shape>& bundle, const auto& enter) {
#pragma unroll 1
    while ((first += Shape::kKeys) < end_) {
      if (const int word = first / kRunKeys / 32; Shape::kSparse && word != word_) {
        needed_ = kept_bits<kWarp>(args, bundle.rows, bundle.kv_head, word_ = word);
        enter(word);
      }
      if (!Shape::kSparse || (needed_ >> first / kRunKeys % 32 & 1) != 0) return true;
    }
    return false;
  }

  int first;  // of the present run's keys

 private:
  int end_;
  int word_ = -1;
  uint32_t needed_ = 0;
};

// Calls `action` for each stage of this block's share of a bundle, in the order of attend_runs(). It gets the run's
// first key, and 0 for its keys or 1 for its values.
template <typename Shape>
NYBBLE_DEVICE void for_each_stage(const AttentionArgs& args, const Bundle<Shape>& bundle, int shares,
                                  const auto& action) {
#pragma unroll 1
  for (int segment = bundle.first_segment; segment < bundle.segments.end; segment += shares) {
    Runs<Shape> runs(bundle, segment);
    int last = -1;
#pragma unroll 1
    for (bool goes_on = true; goes_on; last = runs.first) {
      goes_on = runs.advance(args, bundle, [](int) {});
#pragma unroll 1
      for (int part = goes_on ? 0 : 1; part < (last < 0 ? 1 : 2); ++part) action(part == 0 ? runs.first : last, part);
    }
  }
}

// The longest bundles come first, so blocks take each round of them in the opposite order to the last.
template <typename Shape>
NYBBLE_DEVICE void for_own_bundles(const AttentionArgs& args, const Bundles& bundles, const auto& action) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    const int index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= bundles.shares * bundles.of_a_share) return;
    if (const Bundle<Shape> bundle(args, bundles, index); !bundle.empty()) action(bundle);
  }
}

// A warp asks for a page.
template <typename Shape>
NYBBLE_DEVICE void fetch_whole_run(const AttentionArgs& args, const Bundles& bundles, const Bundle<Shape>& bundle,
                                   int first, int part, RingCursor<Shape>& ring) {
  constexpr int kPages = Shape::kKeys / kPageTokens;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int page = args.step.pages[bundle.span.page_table(args.kv_kind) + first / kPageTokens + warp % kPages];
  const int row = ((page * args.shape.kv_heads + bundle.kv_head) * 2 + part) * kPageTokens;
  if (first + Shape::kKeys > first_fresh_key(bundle.span)) wait_for_last_kernel();
  ring.wait_until_emptied();
  if (warp < kPages && is_elected()) {
    arrive_expecting(ring.filled(), Shape::kStageBytes / kPages);
#pragma unroll
    for (int panel = 0; panel < Shape::kChannels / 64; ++panel) {
      copy_box(ring.data() + panel * Shape::kPanelBytes + warp * 128 * kPageTokens, bundles.cache, 64 * panel, row,
               ring.filled());
    }
  } else {
    arrive(ring.filled());
  }
  ring.advance();
}

template <typename Shape>
NYBBLE_DEVICE void fill_ring(const AttentionArgs& args, const Bundles& bundles, const Bundle<Shape>& bundle,
                             RingCursor<Shape>& ring) {
  constexpr int kChannels = Shape::kChannels;
  constexpr int kChunks = kChannels / 8;
  constexpr int kRowsAtOnce = kWarpgroup / kChunks;
  const int own_row = threadIdx.x / kChunks;
  const uint32_t own_panel = threadIdx.x % kChunks / 8 * Shape::kPanelBytes;
  for_each_stage(args, bundle, bundles.shares, [&](int first, int part) {
    if (first >= bundle.keys.begin && first + Shape::kKeys <= bundle.keys.end)
      return fetch_whole_run(args, bundles, bundle, first, part, ring);
    const uint16_t* from[Shape::kKeys / kPageTokens];
#pragma unroll
    for (int i = 0; i < Shape::kKeys / kPageTokens; ++i) {
      const uint32_t key = max(bundle.keys.begin, min(first + i * kPageTokens, bundle.keys.end - 1));
      from[i] = page_at<uint16_t>(args, bundle.span, key / kPageTokens, bundle.kv_head) +
                (part * kPageTokens * kChannels + 8 * threadIdx.x);
    }
    if (first + Shape::kKeys > first_fresh_key(bundle.span)) wait_for_last_kernel();
    ring.wait_until_emptied();
#pragma unroll
    for (int row = 0; row < Shape::kKeys; row += kRowsAtOnce) {
      // Other tokens become zeros: they may hold NaN, which a weight of zero would not cancel.
      const uint32_t place = first + row + own_row - bundle.keys.begin;
      copy_async(ring.data() + own_panel + swizzled<128>(own_row + row % 8, threadIdx.x % 8) + 128 * (row / 8 * 8),
                 from[row / kPageTokens] + row % kPageTokens * kChannels, place < bundle.keys.size() ? 16 : 0);
    }
    arrive_after_copies(ring.filled());
    ring.advance();
  });
}

// `positions` are those of the lane's two queries.
template <typename Shape>
NYBBLE_DEVICE void attend_keys(const AttentionArgs& args, const Bundle<Shape>& bundle, int segment,
                               const int (&positions)[2], RingCursor<Shape>& ring, const Turns<Shape::kGroups>& turns,
                               typename Shape::State& state) {
  uint32_t own_bits[2] = {};
  const auto enter = [&](int word) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const int row = bundle.span.first_row + positions[query] - bundle.span.first_position;
      own_bits[query] = kept_bits<4>(args, {row, row + 1}, bundle.kv_head, word);
    }
  };
  const int open_keys = bundle.open_keys(args);
  // The first keys of the runs that the whole warp sees all of.
  const Range open = {__reduce_max_sync(kAllLanes, args.shape.first_visible(positions[1])),
                      __reduce_min_sync(kAllLanes, max(positions[0] + 1, open_keys) + 1 - Shape::kKeys)};
  const float scale = args.score_scale * kLog2E;
  Runs<Shape> runs(bundle, segment);
  attend_runs<Shape>(
      state, ring.base - Shape::kRingAt + turns.group * 64 * 128, ring, ring, turns,
      [&] { return runs.advance(args, bundle, enter); },
      [&](float4(&scores)[Shape::kKeys / 8]) {
        const auto keeps = [&](int query) {
          return !Shape::kSparse || (own_bits[query] >> runs.first / kRunKeys % 32 & 1) != 0;
        };
        if (runs.first < open.begin || runs.first >= open.end)
          hide_keys(args, scores, positions, runs.first + threadIdx.x % 4 * 2, open_keys);
        return exponentiate(state, scores, scale, highest_scores(scores, scale), {keeps(0), keeps(1)});
      });
}

// Two lanes copy each of a warp's 16 queries. Queries past the end repeat the last one.
template <typename Shape>
NYBBLE_DEVICE void load_queries(const AttentionArgs& args, const Bundle<Shape>& bundle, int group, uint32_t panels,
                                int thread) {
  const auto meet_warpgroup = [&] {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + Shape::kGroups + thread / kWarpgroup) : "memory");
  };
  const int own = min(bundle.queries.begin + thread / 2, bundle.queries.end - 1);
  const uint16_t* from = query_at(args, bundle.span.first_row + own / group, bundle.kv_head * group + own % group);
  meet_warpgroup();
#pragma unroll
  for (int chunk = 0; chunk < Shape::kChannels / 8 && thread < Shape::kQueryThreads; chunk += 2) {
    copy_async(panels + chunk / 8 * Shape::kQueryPanelBytes + swizzled<128>(thread / 2, chunk % 8 + thread % 2),
               from + 8 * (chunk + thread % 2));
  }
  commit_copies();
  wait_for_copies<0>();
  fence_for_async_units();
  meet_warpgroup();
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
NYBBLE_DEVICE void attend_bundle(const AttentionArgs& args, const Bundles& bundles, const Bundle<Shape>& bundle,
                                 uint8_t* shared, RingCursor<Shape>& ring, const Turns<Shape::kGroups>& turns,
                                 int thread) {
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
  load_queries(args, bundle, group, ring.base - Shape::kRingAt, thread);

  const int blocks = Shape::kOneToken ? min(bundles.shares, bundle.segments.size()) : 1;
  const int unit = blocks > 1 ? blockIdx.x % bundles.of_a_share : 0;
  const int segment_floats = group * partial_floats(kChannels);
  float* partials = args.partials + unit * args.max_segments * segment_floats;
  ParkedResult<Shape> earlier(shared, thread);
#pragma unroll 1
  for (int segment = bundle.first_segment; segment < bundle.segments.end; segment += blocks) {
    typename Shape::State state;
    attend_keys(args, bundle, segment, positions, ring, turns, state);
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
  auto ring = RingCursor<Shape>::start(ring_memory + Shape::kRingAt, kWarpgroup, Shape::kWarps);
  let_next_kernel_start();
  if (Shape::kSparse || args.is_widened) wait_for_last_kernel();
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0) - 1;
  if (group < 0) {
    shrink_registers<Shape::kCopyingRegisters>();
    for_own_bundles<Shape>(args, bundles, [&](const Bundle<Shape>& bundle) { fill_ring(args, bundles, bundle, ring); });
    commit_copies();
    wait_for_copies<0>();
  } else {
    grow_registers<Shape::kMultiplyingRegisters>();
    Turns<Shape::kGroups>{group}.start();
    for_own_bundles<Shape>(args, bundles, [&](const Bundle<Shape>& bundle) {
      if (Shape::kOneToken || 64 * group < bundle.queries.size()) {
        const Turns<Shape::kGroups> turns{group, 64 * (Shape::kGroups - 1) < bundle.queries.size()};
        attend_bundle(args, bundles, bundle, ring_memory, ring, turns, threadIdx.x - kWarpgroup);
      } else {
        for_each_stage(args, bundle, 1, [&](int, int) {
          const TakenStage stage(ring);
          __syncwarp();
          stage.release();
        });
      }
    });
  }
}

// `tiles` of the step, each of up to `rows` rows. Some block of the grid always has work, and waits for the last
// kernel.
template <typename Shape>
cudaError_t launch_shape(const Queue& queue, const AttentionArgs& args, Range tiles, int rows) {
  const int group = args.shape.heads / args.shape.kv_heads;
  const int of_a_tile = ceil_div(rows * group, Bundle<Shape>::kBundleQueries);
  const int count = tiles.size() * of_a_tile * args.shape.kv_heads;
  const int max_blocks = Shape::kOneToken ? partial_blocks(queue) : queue.multiprocessors;
  // A short window has too few keys to share out.
  const bool short_window = args.shape.window > 0 && args.shape.window <= 2 * kRunKeys;
  const int shares = Shape::kOneToken && !short_window ? std::clamp(max_blocks / count, 1, args.max_segments) : 1;
  const CUtensorMap cache =
      tensor_map(args.cache, CU_TENSOR_MAP_DATA_TYPE_UINT16, {Shape::kChannels, INT_MAX},
                 sizeof(uint16_t) * Shape::kChannels, {64, kPageTokens}, CU_TENSOR_MAP_SWIZZLE_128B);
  return launch(queue, attend_warpgroups<Shape>, std::min(shares * count, max_blocks),
                kWarpgroup + Shape::kWarps * kWarp, Shape::kRingAt + Shape::kBarriersAt + 16 * Shape::kStages, args,
                Bundles{cache, group, tiles.begin, of_a_tile, count, shares});
}

template <Use kUse>
cudaError_t launch_bundles(const Queue& queue, const AttentionArgs& args, Range tiles, int rows) {
  if (tiles.size() == 0) return cudaSuccess;
  if (args.shape.index.dim > 0) return launch_shape<KvRing<128, kUse, true>>(queue, args, tiles, rows);
  if constexpr (kUse == Use::kPrompts) {
    if (args.channels == 256) return launch_shape<KvRing<256, kUse>>(queue, args, tiles, rows);
  }
  return (args.channels == 64 ? launch_shape<KvRing<64, kUse>> : launch_shape<KvRing<128, kUse>>)(queue, args, tiles,
                                                                                                  rows);
}

}  // namespace

cudaError_t launch_warpgroup_attention(const Queue& queue, const AttentionArgs& args) {
  const cudaError_t status =
      (queue.batch_invariant ? launch_bundles<Use::kPromptsInSegments>
                             : launch_bundles<Use::kPrompts>)(queue, args, {0, args.step.query_tiles}, kQueryTileRows);
  if (status != cudaSuccess || args.step.decoding == 0) return status;
  if (!queue.batch_invariant) return launch_decode_attention(queue, args);
  const Range tiles = {args.step.query_tiles, args.step.query_tiles + args.step.decoding};
  return (args.shape.heads <= kHeadsInTile * args.shape.kv_heads
              ? launch_bundles<Use::kOneToken>
              : launch_bundles<Use::kPromptsInSegments>)(queue, args, tiles, 1);
}

}  // namespace nybble::cuda
