// The indexer of sparse attention, in two kernels. In the first a warp keeps one row's queries in registers, and scores
// tiles of 16 keys on the tensor cores, straight from the cache. Neighbouring warps take the same keys for other rows,
// so the L1 cache bounds a prompt. In the second a block finds the lowest score that stays by a radix search, and
// lists the entries in order. The latency of its four passes bounds it.

#include "backends/cuda/device/op_cache.cuh"
#include "ops/routing.h"

namespace nybble::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kTileKeys = 16;
constexpr int kChunks = kIndexDim / 32;  // of 16 bytes, that a lane has of a key or a query
constexpr int kChoiceThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
static_assert(kBins == 2 * kChoiceThreads);

// Lane 4g + t has chunks t, t + 4, ... of vector g. Keys and queries put their channels in the same other order, which
// leaves the products as they are.
struct Vector {
  NYBBLE_DEVICE void load(const uint16_t* from) {
#pragma unroll
    for (int j = 0; j < kChunks; ++j) chunks[j] = reinterpret_cast<const uint4*>(from)[4 * j + threadIdx.x % 4];
  }

  uint4 chunks[kChunks] = {};
};

NYBBLE_DEVICE float positive(float x) { return x < 0 ? 0 : x; }  // which keeps NaN

template <int kHeadTiles, bool kFloatWeights>
__global__ void __launch_bounds__(kScoreWarps* kWarp)
    index_scores(const __grid_constant__ IndexerArgs args, int parts) {
  let_next_kernel_start();
  const int item = blockIdx.x * kScoreWarps + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int row = args.first_row + args.rows - 1 - item % args.rows;  // those that see the most keys start first
  const int part = item / args.rows;
  const RowsCache cache(args.cache, row);
  const int entries = cache.entries();
  if (part >= parts || part * kTileKeys >= entries || entries <= args.output.columns / args.columns_each)
    return wait_for_last_kernel();
  const auto places_from = [&](int first) {
    return int2{cache.place_of(min(first + lane / 4, entries - 1)),
                cache.place_of(min(first + lane / 4 + 8, entries - 1))};
  };
  const int stride = parts * kTileKeys;
  const int2 first_places = places_from(part * kTileKeys);
  int2 places = places_from(part * kTileKeys + stride);
  wait_for_last_kernel();

  Vector next[2];
  next[0].load(cache.at(first_places.x));
  next[1].load(cache.at(first_places.y));
  const int heads = args.weights.columns;
  Vector queries[kHeadTiles];
  float2 weights[kHeadTiles];
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
    if (8 * tile + lane / 4 < heads)
      queries[tile].load(args.queries.row<uint16_t>(row) + (8 * tile + lane / 4) * kIndexDim);
    const int head = 8 * tile + lane % 4 * 2;
    const auto weight = [&](int own) -> float {
      if (own >= heads) return 0;
      return kFloatWeights ? args.weights.row<float>(row)[own] : decode_bf16(args.weights.row<uint16_t>(row)[own]);
    };
    weights[tile] = make_float2(weight(head), weight(head + 1));
  }
  uint32_t* scores = args.scores + static_cast<size_t>(row - args.first_row) * args.scores_stride;
#pragma unroll 1
  for (int first = part * kTileKeys; first < entries; first += stride) {
    uint4 keys[2 * kChunks];
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const uint4& low = next[0].chunks[j];
      const uint4& high = next[1].chunks[j];
      keys[2 * j] = {low.x, high.x, low.y, high.y};
      keys[2 * j + 1] = {low.z, high.z, low.w, high.w};
    }
    if (first + stride < entries) {
      next[0].load(cache.at(places.x));
      next[1].load(cache.at(places.y));
      places = places_from(first + 2 * stride);
    }
    float2 sums = {};
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      float4 products = {};
#pragma unroll
      for (int j = 0; j < kChunks; ++j) {
        const uint4& query = queries[tile].chunks[j];
        multiply_add(products, keys[2 * j], query.x, query.y);
        multiply_add(products, keys[2 * j + 1], query.z, query.w);
      }
      sums = {fmaf(weights[tile].y, positive(products.y), fmaf(weights[tile].x, positive(products.x), sums.x)),
              fmaf(weights[tile].y, positive(products.w), fmaf(weights[tile].x, positive(products.z), sums.y))};
    }
    sums = {reduce_lanes(sums.x, 4, Add()), reduce_lanes(sums.y, 4, Add())};
    const int entry = first + lane / 4 + lane % 4 * 8;
    if (lane % 4 < 2 && entry < entries) scores[entry] = choice_key(lane % 4 == 0 ? sums.x : sums.y);
  }
}

struct Counts {
  int before;  // of the threads before this one
  int all;
};

NYBBLE_DEVICE Counts count_in_block(int own) {
  __shared__ int of_warps[kWarp];
  const int lane = threadIdx.x % kWarp;
  int through = own;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += other;
  }
  __syncthreads();
  if (lane == kWarp - 1) of_warps[threadIdx.x / kWarp] = through;
  __syncthreads();
  const int other = of_warps[lane];
  return {through - own + __reduce_add_sync(kAllLanes, lane < threadIdx.x / kWarp ? other : 0),
          __reduce_add_sync(kAllLanes, other)};
}

// Four scores. Those past the end are 0, which is below any choice_key().
NYBBLE_DEVICE uint4 scores_from(const uint32_t* scores, int first, int entries) {
  const uint4 four = first < entries ? *reinterpret_cast<const uint4*>(scores + first) : uint4{};
  return {four.x, first + 1 < entries ? four.y : 0, first + 2 < entries ? four.z : 0, first + 3 < entries ? four.w : 0};
}

struct Cut {
  uint32_t lowest;
  int equals;  // that stay
};

// There are more entries than are wanted.
NYBBLE_DEVICE Cut find_cut(const uint32_t* scores, int entries, int wanted) {
  __shared__ __align__(8) int bins[kBins];  // the highest digit first
  __shared__ Cut found;
  Cut cut = {0, wanted};
  uint32_t known = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    // The last two digits share a bit.
    const int shift = max(0, 32 - kDigitBits * (pass + 1));
    reinterpret_cast<int2*>(bins)[threadIdx.x] = {};
    __syncthreads();
#pragma unroll 4
    for (int first = 4 * threadIdx.x; first < entries; first += 4 * kChoiceThreads) {
      const uint4 four = scores_from(scores, first, entries);
      const auto tally = [&](uint32_t score) {
        if ((score & known) == cut.lowest) atomicAdd(bins + (~score >> shift) % kBins, 1);
      };
      tally(four.x);
      tally(four.y);
      tally(four.z);
      tally(four.w);
    }
    __syncthreads();
    const int2 own = reinterpret_cast<const int2*>(bins)[threadIdx.x];
    const int left = cut.equals - count_in_block(own.x + own.y).before;
    if (left > 0 && left <= own.x + own.y) {
      const uint32_t digit = kBins - 1 - (2 * threadIdx.x + (left > own.x ? 1 : 0));
      found = {cut.lowest | digit << shift, left > own.x ? left - own.x : left};
    }
    __syncthreads();
    cut = found;
    known = ~0U << shift;
  }
  return cut;
}

__global__ void __launch_bounds__(kChoiceThreads) index_choice(const __grid_constant__ IndexerArgs args) {
  let_next_kernel_start();
  const int row = args.first_row + blockIdx.x;
  const RowsCache cache(args.cache, row);
  const int entries = cache.entries();
  const int each = args.columns_each;
  const int wanted = args.output.columns / each;
  const bool chooses = entries > wanted && wanted > 0;
  float* output = args.output.row<float>(row);
  wait_for_last_kernel();

  // All entries if they are few, and then the tokens of the unfinished group.
  for (int column = (chooses ? wanted * each : 0) + threadIdx.x; column < args.output.columns;
       column += kChoiceThreads) {
    const bool is_last = column >= wanted * each;
    const int listed = is_last ? column + (entries - wanted) * each : column;
    output[column] = listed <= cache.position && (is_last || column < entries * each) ? listed : -1;
  }
  if (chooses) {
    const uint32_t* scores = args.scores + static_cast<size_t>(blockIdx.x) * args.scores_stride;
    const Cut cut = find_cut(scores, entries, wanted);
    int2 passed = {};  // the scores above the cut, and those equal to it
#pragma unroll 1
    for (int start = 0; start < entries; start += 4 * kChoiceThreads) {
      const int first = start + 4 * threadIdx.x;
      const uint4 four = scores_from(scores, first, entries);
      const uint32_t own[] = {four.x, four.y, four.z, four.w};
      int both = 0;
#pragma unroll
      for (const uint32_t score : own) both += score > cut.lowest ? 1 : (score == cut.lowest ? 1 << 16 : 0);
      const Counts counts = count_in_block(both);
      int equals = passed.y + (counts.before >> 16);
      int place = passed.x + (counts.before & 0xFFFF) + min(equals, cut.equals);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (own[i] < cut.lowest || (own[i] == cut.lowest && equals++ >= cut.equals)) continue;
#pragma unroll 1
        for (int token = 0; token < each; ++token) output[place * each + token] = (first + i) * each + token;
        ++place;
      }
      passed = {passed.x + (counts.all & 0xFFFF), passed.y + (counts.all >> 16)};
    }
  }
  cache.store_own();
}

}  // namespace

cudaError_t launch_index_scores(const Queue& queue, const IndexerArgs& args) {
  // Enough warps that rows of different lengths even out, but not many more than fit where a row is alone.
  const int warps = queue.multiprocessors * (args.rows == 1 ? 4 : 16);
  const int parts = std::min(ceil_div(warps, args.rows), ceil_div(args.scores_stride, kTileKeys));
  const bool are_floats = args.weights.type == Element::kF32;
  auto* for_few_heads = are_floats ? index_scores<4, true> : index_scores<4, false>;
  auto* for_many_heads = are_floats ? index_scores<8, true> : index_scores<8, false>;
  return launch(queue, args.weights.columns <= kMaxIndexHeads / 2 ? for_few_heads : for_many_heads,
                ceil_div(parts * args.rows, kScoreWarps), kScoreWarps * kWarp, 0, args, parts);
}

cudaError_t launch_index_choice(const Queue& queue, const IndexerArgs& args) {
  return launch(queue, index_choice, args.rows, kChoiceThreads, 0, args);
}

}  // namespace nybble::cuda
