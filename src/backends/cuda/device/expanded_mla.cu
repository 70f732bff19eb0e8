// Causal attention for MLA's expanded form on Hopper: keys of 128 + 64 channels and values of 128. The tensor cores
// bound it.
//
// A block takes tile after tile of 128 queries of one head. One thread has TMA bring the queries, and runs of 128 keys
// and values, into three rings of panels; a panel is [128 rows][64 channels], swizzled. Two warpgroups take 64 queries
// each, in the loop of flash_pipeline.cuh.
//
// A long context is expanded in slabs, so that scratch memory does not grow with it. Between two slabs a tile keeps its
// registers in memory, in fp32.

#include "backends/cuda/device/flash_pipeline.cuh"
#include "backends/cuda/expanded_mla_launches.h"

namespace nybble::cuda {
namespace {

constexpr int kRows = kMlaTileRows;
constexpr int kPanelBytes = 128 * kRows;
constexpr int kKeyChannels = kMlaPlain + kMlaRotary;
constexpr int kMultipliers = 2 * kWarpgroup;
constexpr int kAllBarriersAt = (3 * kKeyChannels + 2 * kMlaValue) / 64 * kPanelBytes;

template <int kRingAt, int kRingStages, int kChannels, int kFirstBarrier>
struct PanelRing {
  static constexpr int kAt = kRingAt;
  static constexpr int kStages = kRingStages;
  static constexpr int kPanels = kChannels / 64;
  static constexpr int kStageBytes = kPanels * kPanelBytes;
  static constexpr int kEnd = kAt + kStages * kStageBytes;
  static constexpr int kBarriersAt = kAllBarriersAt - kAt + 16 * kFirstBarrier;
};
using QueryRing = PanelRing<0, 1, kKeyChannels, 0>;
using KeyRing = PanelRing<QueryRing::kEnd, 2, kKeyChannels, 1>;
using ValueRing = PanelRing<KeyRing::kEnd, 2, kMlaValue, 3>;
static_assert(ValueRing::kEnd == kAllBarriersAt);

struct Rings {
  RingCursor<QueryRing> queries;
  RingCursor<KeyRing> keys;
  RingCursor<ValueRing> values;
};

struct QueryBlock {
  int head;
  int index;  // among the tiles of all heads
  int first_row;
  int runs;
  bool is_last;  // no later slab has keys for it
};

// Later tiles see more keys. Where blocks take several, they take them in pairs from both ends, which are equal work.
// Neighbouring blocks have the same head, whose keys then stay in the L2 cache.
NYBBLE_DEVICE void for_own_tiles(const ExpandedMlaArgs& args, const auto& action) {
  const int tiles = ceil_div(args.span.rows, kRows);
  const int together = args.heads * tiles > gridDim.x ? 2 : 1;
  const int of_a_head = ceil_div(tiles, together);
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const int item = turn / together * gridDim.x + blockIdx.x;
    if (item >= args.heads * of_a_head) return;
    const int head = item / of_a_head;
    const int early = item % of_a_head;
    const bool is_second = turn % together == 1;
    const int tile = is_second ? early : tiles - 1 - early;
    const int end = args.span.first_position + min(args.span.rows, (tile + 1) * kRows);
    if (end <= args.keys.begin || (is_second && 2 * early + 1 == tiles)) continue;
    action(QueryBlock{head, head * tiles + tile, tile * kRows,
                      ceil_div(min(end, args.keys.end) - args.keys.begin, kRows), end <= args.keys.end});
  }
}

// `copy` takes a panel's number and its place.
template <typename Shape>
NYBBLE_DEVICE void fill(RingCursor<Shape>& ring, const auto& copy) {
  ring.wait_until_emptied();
  arrive_expecting(ring.filled(), Shape::kStageBytes);
#pragma unroll
  for (int panel = 0; panel < Shape::kPanels; ++panel) copy(panel, ring.data() + panel * kPanelBytes, ring.filled());
  ring.advance();
}

// The keys of a run go ahead of the values of the one before, as they are needed. Rows past a map's end are zeros.
NYBBLE_DEVICE void fill_rings(const ExpandedMlaArgs& args, const QueryBlock& tile, Rings& rings) {
  const int column = tile.head * (kMlaPlain + kMlaValue);
#pragma unroll 1
  for (int run = 0; run <= tile.runs; ++run) {
    if (run < tile.runs) {
      fill(rings.keys, [&](int panel, uint32_t to, uint32_t barrier) {
        const bool is_plain = panel < kMlaPlain / 64;
        copy_box(to, is_plain ? args.expanded : args.latents, is_plain ? column + 64 * panel : 0, run * kRows, barrier);
      });
    }
    if (run == 0) {
      fill(rings.queries, [&](int panel, uint32_t to, uint32_t barrier) {
        copy_box(to, args.queries, tile.head * kKeyChannels + 64 * panel, tile.first_row, barrier);
      });
    } else {
      fill(rings.values, [&](int panel, uint32_t to, uint32_t barrier) {
        copy_box(to, args.expanded, column + kMlaPlain + 64 * panel, (run - 1) * kRows, barrier);
      });
    }
  }
}

// One warpgroup's half of a tile. A lane has two queries, eight rows apart.
class Attender {
 public:
  static constexpr int kKeys = kRows;
  static constexpr int kKeyChannels = kMlaPlain + kMlaRotary;
  static constexpr int kQueryPanelBytes = kPanelBytes;

  NYBBLE_DEVICE Attender(const ExpandedMlaArgs& args, const QueryBlock& tile, int thread)
      : args_(args),
        lane_(thread % kWarp),
        row_(tile.first_row + thread / kWarp * 16 + lane_ / 4),
        carried_(args.carried + static_cast<size_t>(tile.index) * (kMlaCarriedFloats / 4) + thread) {}

  NYBBLE_DEVICE void attend(const QueryBlock& tile, Rings& rings, const Turns<2>& turns) {
    if (args_.keys.begin > 0) resume();
    const TakenStage queries(rings.queries);
    const float scale = args_.score_scale * kLog2E;
    int run = -1;
    attend_runs<Attender>(
        state_, queries.data + turns.group * (kPanelBytes / 2), rings.keys, rings.values, turns,
        [&] { return ++run < tile.runs; },
        [&](float4(&scores)[kRows / 8]) {
          if (run + 1 == tile.runs) queries.release();
          hide_later_keys(scores, run);
          return exponentiate(state_, scores, scale, highest_scores(scores, scale), {true, true});
        });
    tile.is_last ? write(tile.head) : keep();
  }

 private:
  NYBBLE_DEVICE void hide_later_keys(float4 (&scores)[kRows / 8], int run) const {
    // Counted from the lane's first key.
    const int last_seen = args_.span.first_position + row_ - (args_.keys.begin + run * kRows + lane_ % 4 * 2);
    if (!__any_sync(kAllLanes, last_seen < kRows - 7)) return;
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const auto shown = [&](float score, int key) { return key <= last_seen ? score : -INFINITY; };
      const float4& own = scores[i];
      scores[i] = {shown(own.x, 8 * i), shown(own.y, 8 * i + 1), shown(own.z, 8 * i - 8), shown(own.w, 8 * i - 7)};
    }
  }

  NYBBLE_DEVICE void resume() {
#pragma unroll
    for (int i = 0; i < kMlaValue / 8; ++i) state_.sums[i] = carried_[i * kMultipliers];
    const float4 rest = carried_[kMlaValue / 8 * kMultipliers];
    state_.highest[0] = rest.x;
    state_.highest[1] = rest.y;
    state_.total[0] = rest.z;
    state_.total[1] = rest.w;
  }

  NYBBLE_DEVICE void keep() const {
#pragma unroll
    for (int i = 0; i < kMlaValue / 8; ++i) carried_[i * kMultipliers] = state_.sums[i];
    carried_[kMlaValue / 8 * kMultipliers] = {state_.highest[0], state_.highest[1], state_.total[0], state_.total[1]};
  }

  NYBBLE_DEVICE void write(int head) const {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float factor = args_.value_scale / state_.whole_total(query);
      const int row = row_ + 8 * query;
      auto* pairs =
          reinterpret_cast<uint32_t*>(args_.output.row<uint16_t>(args_.span.first_row + row) + head * kMlaValue);
#pragma unroll
      for (int i = 0; i < kMlaValue / 8; ++i) {
        const float2 pair = state_.sum_pair(query, i);
        if (row < args_.span.rows) pairs[4 * i + lane_ % 4] = make_pair(pair.x * factor, pair.y * factor);
      }
    }
  }

  const ExpandedMlaArgs& args_;
  int lane_;
  int row_;  // of the lane's first query, in the chunk
  float4* carried_;
  AttentionWarp<uint16_t, kMlaValue> state_;
};

__global__ void __launch_bounds__(kWarpgroup + kMultipliers, 1)
    attend_expanded(const __grid_constant__ ExpandedMlaArgs args) {
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  constexpr int kWarps = kMultipliers / kWarp;
  Rings rings = {RingCursor<QueryRing>::start(ring_memory + QueryRing::kAt, 1, kWarps),
                 RingCursor<KeyRing>::start(ring_memory + KeyRing::kAt, 1, kWarps),
                 RingCursor<ValueRing>::start(ring_memory + ValueRing::kAt, 1, kWarps)};
  let_next_kernel_start();
  wait_for_last_kernel();
  const int half = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0) - 1;
  if (half < 0) {
    shrink_registers<40>();
    if (threadIdx.x == 0) for_own_tiles(args, [&](const QueryBlock& tile) { fill_rings(args, tile, rings); });
  } else {
    grow_registers<232>();
    const Turns<2> turns{half};
    turns.start();
    for_own_tiles(args, [&](const QueryBlock& tile) {
      Attender(args, tile, threadIdx.x - kWarpgroup).attend(tile, rings, turns);
    });
  }
}

// A block takes a row, a warp a head at a time, and a lane one pair of channels.
__global__ void __launch_bounds__(256)
    turn_queries(const AttentionArgs args, const Matrix queries, int first_row, bool interleaved) {
  static_assert(kMlaRotary == 2 * kWarp);
  let_next_kernel_start();
  const int row = first_row + blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  float2 turn;
  sincosf(__fmul_rn(position_of(span_of(args, row), row), args.frequencies[lane]), &turn.y, &turn.x);
  wait_for_last_kernel();
  for (int head = threadIdx.x / kWarp; head < args.shape.heads; head += blockDim.x / kWarp) {
    uint16_t* channels = queries.row<uint16_t>(row) + head * kKeyChannels + kMlaPlain;
    const float first = decode_bf16(channels[interleaved ? 2 * lane : lane]);
    const float second = decode_bf16(channels[interleaved ? 2 * lane + 1 : lane + kWarp]);
    __syncwarp();
    channels[lane] = to_bf16((first * turn.x - second * turn.y) * args.rope_factor);
    channels[lane + kWarp] = to_bf16((second * turn.x + first * turn.y) * args.rope_factor);
  }
}

// A thread takes 16 bytes of the cache.
template <typename Stored>
__global__ void __launch_bounds__(256)
    gather_latents(const AttentionArgs args, const SequenceSpan span, const Range keys, uint16_t* latents) {
  constexpr int kChunks = kWidestLatent / kChunkChannels<Stored>;
  let_next_kernel_start();
  wait_for_last_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int key = keys.begin + index / kChunks;
  if (key >= keys.end) return;
  const auto* page = reinterpret_cast<const uint4*>(page_at<Stored>(args, span, key / kPageTokens, 0));
  const uint4 own = page[key % kPageTokens * kChunks + index % kChunks];
  auto* to = reinterpret_cast<uint4*>(latents);
  if constexpr (kIsFp8<Stored>) {
    widen_chunk(own, to + 2 * index);
  } else {
    to[index] = own;
  }
}

}  // namespace

cudaError_t launch_turn_queries(const Queue& queue, const AttentionArgs& args, const Matrix& queries, Range rows,
                                bool interleaved) {
  return launch(queue, turn_queries, rows.size(), 256, 0, args, queries, rows.begin, interleaved);
}

cudaError_t launch_gather_latents(const Queue& queue, const AttentionArgs& args, const SequenceSpan& span, Range keys,
                                  uint16_t* latents) {
  const int chunks = keys.size() * kWidestLatent / (args.shape.fp8 ? 16 : 8);
  return launch(queue, args.shape.fp8 ? gather_latents<uint8_t> : gather_latents<uint16_t>, ceil_div(chunks, 256), 256,
                0, args, span, keys, latents);
}

cudaError_t launch_expanded_mla(const Queue& queue, const ExpandedMlaArgs& args) {
  const int blocks = std::min(args.heads * ceil_div(args.span.rows, kRows), queue.multiprocessors);
  constexpr int kStages = QueryRing::kStages + KeyRing::kStages + ValueRing::kStages;
  return launch(queue, attend_expanded, blocks, kWarpgroup + kMultipliers, kAllBarriersAt + 16 * kStages, args);
}

}  // namespace nybble::cuda
