// MLA over chosen entries of a latent cache, on Hopper. Each row has entries of its own, so a block takes heads of one
// row: 64 where rows are many, and otherwise 16. It lists where its entries lie, and gathers them in tiles of 32.
// Warps share out a tile's scores by heads and keys, and its weighted sum by channels. Reading the operands from shared
// memory bounds that.
//
// Where rows are few, a cluster of up to eight blocks shares out the entries, and merges its sums in shared memory.

#include <bit>

#include "backends/cuda/device/op_cache.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kKeys = 32;  // of a tile
constexpr int kStages = 3;
constexpr int kTileHeads = 16;
constexpr int kWeightRowBytes = 2 * kKeys + 16;
constexpr int kListedEach = 9;  // 2,048 and an unfinished group take one round
constexpr int kRoundEntries = kListedEach * kThreads;
constexpr int kMaxSplits = 8;
constexpr float kLog2E = 1.4426950408889634F;
constexpr float kNoScore = -1e30F;

// Lists where those of the candidates from `first` on lie that the row sees, and counts them.
NYBBLE_DEVICE int list_places(const SparseMlaArgs& args, const RowsCache& cache, int row, int first, int candidates,
                              int* places) {
  __shared__ int counts[kWarps];
  const int existing = cache.entries();
  float entries[kListedEach];
#pragma unroll
  for (int k = 0; k < kListedEach; ++k) {
    const int index = first + k * kThreads + threadIdx.x;
    entries[k] = index < candidates ? existing - candidates + index : -1;
    if (index < candidates && args.listed.data != nullptr) entries[k] = args.listed.row<float>(row)[index];
  }
  int own_places[kListedEach];
  unsigned seen = 0;
#pragma unroll
  for (int k = 0; k < kListedEach; ++k) {
    const bool is_seen = entries[k] >= 0 && entries[k] < existing;
    own_places[k] = is_seen ? cache.place_of(static_cast<int>(entries[k])) : 0;
    seen |= is_seen ? 1U << k : 0;
  }
  int through = __popc(seen);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, through, distance);
    if (threadIdx.x % kWarp >= distance) through += other;
  }
  if (threadIdx.x % kWarp == kWarp - 1) counts[threadIdx.x / kWarp] = through;
  __syncthreads();
  int next = through - __popc(seen);
  int all = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    next += warp < threadIdx.x / kWarp ? counts[warp] : 0;
    all += counts[warp];
  }
#pragma unroll
  for (int k = 0; k < kListedEach; ++k) {
    if ((seen >> k & 1) != 0) places[next++] = own_places[k];
  }
  __syncthreads();
  return all;
}

// The running softmax of a block, with scores as powers of two. Lane 4g + t of a warp has heads g (x, y) and g + 8 of
// each tile of heads, and channels 2t and 2t + 1 of each eight of the warp's.
template <int kDim, int kHeadTiles>
class Attender {
 public:
  static constexpr int kHeads = kHeadTiles * kTileHeads;
  static constexpr int kRowBytes = 2 * kDim + 16;  // the padding puts rows on different banks
  static constexpr int kKeysAt = kHeads * kRowBytes;
  static constexpr int kWeightsAt = kKeysAt + kStages * kKeys * kRowBytes;
  static constexpr int kPlacesAt = kWeightsAt + kHeads * kWeightRowBytes;
  static constexpr int kBytes = kPlacesAt + kRoundEntries * sizeof(int);

  NYBBLE_DEVICE Attender(const SparseMlaArgs& args, int row, uint8_t* shared, const float2* turns)
      : args_(args), row_(row), shared_(shared), turns_(turns) {}

  // A sink, or the output so far, is a first term of weight 1 in the block that leads.
  NYBBLE_DEVICE void start(bool leads) {
    for (int head = threadIdx.x / 8; head < kHeads; head += kThreads / 8) {
      const bool exists = first_head_ + head < args_.heads;
      copy_row(head * kRowBytes, args_.queries.row<uint16_t>(row_) + (exists ? first_head_ + head : 0) * kDim, exists);
    }
    const bool continues = leads && args_.so_far.data != nullptr;
    const bool sinks = leads && args_.sinks != nullptr;
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int low = min(first_head_ + tile * kTileHeads + lane_ / 4, args_.heads - 1);
      const int high = min(low + 8, args_.heads - 1);
      totals_[tile] = continues || sinks ? float4{1, 1, 1, 1} : float4{};
      highest_[tile] = {kNoScore, kNoScore};
      if (sinks) highest_[tile] = {args_.sinks[low], args_.sinks[high]};
#pragma unroll
      for (int n = 0; n < kChannelTiles; ++n) sums_[tile][n] = {};
      if (continues) {
        const float* lows = args_.so_far.row<float>(row_) + low * (kDim + 1);
        const float* highs = args_.so_far.row<float>(row_) + high * (kDim + 1);
        highest_[tile] = {lows[kDim], highs[kDim]};
#pragma unroll
        for (int n = 0; n < kChannelTiles; ++n)
          sums_[tile][n] = {lows[channel(n)], lows[channel(n) + 1], highs[channel(n)], highs[channel(n) + 1]};
      }
    }
  }

  NYBBLE_DEVICE void attend(const RowsCache& cache, const int* places, int count, bool is_first) {
    const auto fetch = [&](int tile) {
      const int key = tile * kKeys + threadIdx.x / 8;
      if (tile * kKeys < count) {
        copy_row(kKeysAt + (tile % kStages * kKeys + threadIdx.x / 8) * kRowBytes,
                 cache.at(places[min(key, count - 1)]), key < count);
      }
      commit_copies();
    };
    fetch(0);
    fetch(1);
    // Only now, so that the copies above did not wait for what start() loads.
#pragma unroll
    for (float2& highest : highest_) {
      if (is_first) highest = {fmaxf(highest.x * kLog2E, kNoScore), fmaxf(highest.y * kLog2E, kNoScore)};
    }
#pragma unroll 1
    for (int tile = 0; tile * kKeys < count; ++tile) {
      wait_for_copies<1>();
      __syncthreads();
      fetch(tile + 2);
      const uint32_t keys = shared_address(shared_) + kKeysAt + tile % kStages * kKeys * kRowBytes;
      weigh(keys, count - tile * kKeys);
      add_values(keys);
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  NYBBLE_DEVICE void finish_alone() const {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int head = tile * kTileHeads + lane_ / 4;
      const float2 inverse = {inverse_of(totals_[tile].x), inverse_of(totals_[tile].z)};
#pragma unroll
      for (int n = 0; n < kChannelTiles; ++n) {
        const float4& sum = sums_[tile][n];
        write(head, channel(n), {sum.x * inverse.x, sum.y * inverse.x});
        write(head + 8, channel(n), {sum.z * inverse.y, sum.w * inverse.y});
      }
      if (channel(0) == 0) {
        write_logarithm(head, highest_[tile].x, totals_[tile].x);
        write_logarithm(head + 8, highest_[tile].y, totals_[tile].z);
      }
    }
  }

  // Each block leaves its sums where its queries and keys were, and then finishes some heads from those of all.
  NYBBLE_DEVICE void finish_in_cluster(int rank) const {
    constexpr int kStride = kDim + 8;  // after a head's sums come its highest score and its total
    static_assert(kHeads * kStride * sizeof(float) <= kBytes);
    auto* parts = reinterpret_cast<float*>(shared_);
    const auto put = [&](int head, int at, float2 two) {
      *reinterpret_cast<float2*>(parts + head * kStride + at) = two;
    };
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int head = tile * kTileHeads + lane_ / 4;
#pragma unroll
      for (int n = 0; n < kChannelTiles; ++n) {
        put(head, channel(n), {sums_[tile][n].x, sums_[tile][n].y});
        put(head + 8, channel(n), {sums_[tile][n].z, sums_[tile][n].w});
      }
      if (channel(0) == 0) {
        put(head, kDim, {highest_[tile].x, totals_[tile].x});
        put(head + 8, kDim, {highest_[tile].y, totals_[tile].z});
      }
    }
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#pragma unroll 1
    for (int item = threadIdx.x; item < kHeads / args_.splits * (kDim / 4); item += kThreads) {
      const int head = rank + item / (kDim / 4) * args_.splits;
      const int at = item % (kDim / 4) * 4;
      float2 softmaxes[kMaxSplits];
      float4 sums[kMaxSplits];
      float highest = kNoScore;
#pragma unroll
      for (int other = 0; other < kMaxSplits; ++other) {
        softmaxes[other] = {kNoScore, 0};
        sums[other] = {};
        if (other < args_.splits) {
          const auto* part = static_cast<const float*>(__cluster_map_shared_rank(parts + head * kStride, other));
          softmaxes[other] = *reinterpret_cast<const float2*>(part + kDim);
          sums[other] = *reinterpret_cast<const float4*>(part + at);
        }
      }
#pragma unroll
      for (const float2& softmax : softmaxes) highest = fmaxf(highest, softmax.x);
      float total = 0;
      float4 sum = {};
#pragma unroll
      for (int other = 0; other < kMaxSplits; ++other) {
        const float kept = exp2f(softmaxes[other].x - highest);
        total = fmaf(kept, softmaxes[other].y, total);
        sum += {kept * sums[other].x, kept * sums[other].y, kept * sums[other].z, kept * sums[other].w};
      }
      const float inverse = inverse_of(total);
      write(head, at, {sum.x * inverse, sum.y * inverse});
      write(head, at + 2, {sum.z * inverse, sum.w * inverse});
      if (at == 0) write_logarithm(head, highest, total);
    }
    // No block may end while another reads it.
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }

 private:
  static constexpr int kChannelTiles = kDim / 8 / kWarps;
  static constexpr int kKeyWarps = kHeadTiles == 1 ? 4 : 2;  // that score for one tile of heads
  static constexpr int kKeyTiles = kKeys / 8 / kKeyWarps;

  static NYBBLE_DEVICE float inverse_of(float total) { return total == 0 ? 0 : __fdividef(1, total); }
  NYBBLE_DEVICE int channel(int n) const { return (warp_ * kChannelTiles + n) * 8 + lane_ % 4 * 2; }

  // As eight threads. A row that does not exist becomes zeros.
  NYBBLE_DEVICE void copy_row(int to, const uint16_t* from, bool exists) const {
#pragma unroll
    for (int chunk = 0; chunk < kDim / 8; chunk += 8) {
      const int own = chunk + lane_ % 8;
      copy_async(shared_address(shared_) + to + 16 * own, from + 8 * own, exists ? 16 : 0);
    }
  }

  // Leaves the weights of a tile's first `count` keys in shared memory, and shrinks the sums to match.
  NYBBLE_DEVICE void weigh(uint32_t keys, int count) {
    __shared__ __align__(16) float tops[kHeads][kKeyWarps];
    const int own_tile = warp_ / kKeyWarps;
    const int own_head = own_tile * kTileHeads + lane_ / 4;
    const int first_key = warp_ % kKeyWarps * kKeyTiles * 8;
    float4 scores[kKeyTiles] = {};
    if (own_tile < kHeadTiles) {
      const uint32_t queries =
          shared_address(shared_) + (own_tile * kTileHeads + lane_ % 16) * kRowBytes + lane_ / 16 * 16;
      const uint32_t own_keys = keys + (first_key + lane_ % 8) * kRowBytes + lane_ / 8 * 16;
      float4 others[kKeyTiles] = {};
#pragma unroll
      for (int byte = 0; byte < 2 * kDim; byte += 64) {
        const uint4 first = load_matrices(queries + byte);
        const uint4 second = load_matrices(queries + byte + 32);
#pragma unroll
        for (int n = 0; n < kKeyTiles; ++n) {
          const uint4 key = load_matrices(own_keys + n * 8 * kRowBytes + byte);
          multiply_add(scores[n], first, key.x, key.y);
          multiply_add(others[n], second, key.z, key.w);
        }
      }
      float2 top = {kNoScore, kNoScore};
#pragma unroll
      for (int n = 0; n < kKeyTiles; ++n) {
        const int key = first_key + 8 * n + lane_ % 4 * 2;
        const auto scaled = [&](float score, int next) {
          return key + next < count ? score * (args_.score_scale * kLog2E) : -INFINITY;
        };
        float4& own = scores[n];
        own += others[n];
        own = {scaled(own.x, 0), scaled(own.y, 1), scaled(own.z, 0), scaled(own.w, 1)};
        top = {fmaxf(top.x, fmaxf(own.x, own.y)), fmaxf(top.y, fmaxf(own.z, own.w))};
      }
      top = {reduce_lanes(top.x, 4, Larger()), reduce_lanes(top.y, 4, Larger())};
      if (lane_ % 4 < 2) tops[own_head + lane_ % 4 * 8][warp_ % kKeyWarps] = lane_ % 4 == 0 ? top.x : top.y;
    }
    __syncthreads();

    float2 own_top = {};
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      float2 top = highest_[tile];
#pragma unroll
      for (int i = 0; i < kKeyWarps; ++i) {
        const int head = tile * kTileHeads + lane_ / 4;
        top = {fmaxf(top.x, tops[head][i]), fmaxf(top.y, tops[head + 8][i])};
      }
      const float2 kept = {exp2f(highest_[tile].x - top.x), exp2f(highest_[tile].y - top.y)};
      const auto shrink = [&](float4& sum) { sum = {sum.x * kept.x, sum.y * kept.x, sum.z * kept.y, sum.w * kept.y}; };
      highest_[tile] = top;
      if (tile == own_tile) own_top = top;
      shrink(totals_[tile]);
#pragma unroll
      for (float4& sum : sums_[tile]) shrink(sum);
    }
    if (own_tile < kHeadTiles) {
#pragma unroll
      for (int n = 0; n < kKeyTiles; ++n) {
        auto* to = reinterpret_cast<uint32_t*>(shared_ + kWeightsAt + own_head * kWeightRowBytes) + first_key / 2 +
                   4 * n + lane_ % 4;
        to[0] = make_pair(exp2f(scores[n].x - own_top.x), exp2f(scores[n].y - own_top.x));
        to[8 * kWeightRowBytes / 4] = make_pair(exp2f(scores[n].z - own_top.y), exp2f(scores[n].w - own_top.y));
      }
    }
    __syncthreads();
  }

  NYBBLE_DEVICE void add_values(uint32_t keys) {
    constexpr uint32_t kOnes = 0x3F803F80;
    uint4 weights[kHeadTiles][2];
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights[tile][half] = load_matrices(shared_address(shared_) + kWeightsAt + 32 * half + lane_ / 16 * 16 +
                                            (tile * kTileHeads + lane_ % 16) * kWeightRowBytes);
        multiply_add(totals_[tile], weights[tile][half], kOnes, kOnes);
      }
    }
#pragma unroll
    for (int n = 0; n < kChannelTiles; ++n) {
      const uint4 values = load_matrices_transposed(keys + lane_ * kRowBytes + (warp_ * kChannelTiles + n) * 16);
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) {
        multiply_add(sums_[tile][n], weights[tile][0], values.x, values.y);
        multiply_add(sums_[tile][n], weights[tile][1], values.z, values.w);
      }
    }
  }

  NYBBLE_DEVICE void write(int own_head, int at, float2 two) const {
    const int head = first_head_ + own_head;
    if (head >= args_.heads) return;
    if (args_.output.type == Element::kF32) {
      float* to = args_.output.row<float>(row_) + head * (kDim + 1) + at;
      to[0] = two.x;
      to[1] = two.y;
      return;
    }
    if (const unsigned pair = at / 2 - args_.turn.first_pair; pair < args_.turn.pairs) two = turned(two, turns_[pair]);
    *reinterpret_cast<uint32_t*>(args_.output.row<uint16_t>(row_) + head * kDim + at) = make_pair(two.x, two.y);
  }

  NYBBLE_DEVICE void write_logarithm(int own_head, float highest, float total) const {
    const int head = first_head_ + own_head;
    if (head < args_.heads && args_.output.type == Element::kF32)
      args_.output.row<float>(row_)[head * (kDim + 1) + kDim] = (highest + __log2f(total)) * (1 / kLog2E);
  }

  const SparseMlaArgs& args_;
  int row_;
  uint8_t* shared_;
  const float2* turns_;
  int warp_ = threadIdx.x / kWarp;
  int lane_ = threadIdx.x % kWarp;
  int first_head_ = blockIdx.y * kHeads;
  float4 sums_[kHeadTiles][kChannelTiles];
  float4 totals_[kHeadTiles];  // the product with a column of ones
  float2 highest_[kHeadTiles];
};

template <int kDim, int kHeadTiles>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla(const __grid_constant__ SparseMlaArgs args) {
  using Own = Attender<kDim, kHeadTiles>;
  extern __shared__ __align__(128) uint8_t shared[];
  __shared__ float2 turns[kMaxTurnedPairs];
  let_next_kernel_start();
  const int row = blockIdx.x / args.splits;
  const int rank = blockIdx.x % args.splits;
  const RowsCache cache(args.cache, row);
  if (threadIdx.x < args.turn.pairs) turns[threadIdx.x] = turn_of(args.turn, cache.position, threadIdx.x);
  const bool is_listed = args.listed.data != nullptr;
  const int candidates =
      is_listed ? args.listed.columns : (args.window > 0 ? min(args.window, cache.entries()) : cache.entries());
  auto* places = reinterpret_cast<int*>(shared + Own::kPlacesAt);
  if (is_listed) wait_for_last_kernel();
  int count = list_places(args, cache, row, 0, candidates, places);
  wait_for_last_kernel();

  Own attender(args, row, shared, turns);
  attender.start(rank == 0);
#pragma unroll 1
  for (int first = 0;;) {
    const int share = round_up(ceil_div(count, args.splits), kKeys);
    attender.attend(cache, places + rank * share, min(share, count - rank * share), first == 0);
    first += kRoundEntries;
    if (first >= candidates) break;
    count = list_places(args, cache, row, first, candidates, places);
  }
  if (args.splits == 1) {
    attender.finish_alone();
  } else {
    attender.finish_in_cluster(rank);
  }
  if (rank == args.splits - 1 && blockIdx.y == 0) cache.store_own();
}

template <int kDim, int kHeadTiles>
cudaError_t launch_with(const Queue& queue, SparseMlaArgs args, int rows) {
  using Own = Attender<kDim, kHeadTiles>;
  const int head_groups = ceil_div(args.heads, Own::kHeads);
  const int most_keys = args.listed.data != nullptr ? args.listed.columns : args.window;
  // Clusters cannot use every multiprocessor.
  const int room = queue.batch_invariant ? 1 : queue.multiprocessors * 7 / 8 / (rows * head_groups);
  const int useful = most_keys > 0 ? std::min(kMaxSplits, ceil_div(most_keys, kKeys)) : kMaxSplits;
  args.splits = std::bit_floor<unsigned>(std::clamp(room, 1, useful));
  return launch_in_clusters(queue, sparse_mla<kDim, kHeadTiles>, dim3(rows * args.splits, head_groups), args.splits,
                            kThreads, Own::kBytes, args);
}

template <int kDim>
cudaError_t launch_with(const Queue& queue, const SparseMlaArgs& args, int rows) {
  const bool is_few = !queue.batch_invariant && rows * ceil_div(args.heads, kTileHeads) <= queue.multiprocessors / 3;
  return args.heads <= kTileHeads || is_few ? launch_with<kDim, 1>(queue, args, rows)
                                            : launch_with<kDim, 4>(queue, args, rows);
}

}  // namespace

cudaError_t launch_sparse_mla(const Queue& queue, const SparseMlaArgs& args, int rows) {
  return args.cache.fresh.columns == kPlainLatent ? launch_with<kPlainLatent>(queue, args, rows)
                                                  : launch_with<kLatentWithRope>(queue, args, rows);
}

}  // namespace nybble::cuda
