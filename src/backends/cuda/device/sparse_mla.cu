// MLA over chosen entries of a latent cache, for a few rows on Hopper. A cluster of up to eight blocks takes 16 heads
// of one row, shares out its entries, and merges its sums in shared memory. A block lists where the entries lie, and
// gathers its own in tiles of 32. Warps share out a tile's scores by keys, and its weighted sum by channels. The
// latency of those steps bounds it.
//
// Sparse GQA is the same with a row of [key | value] in shared memory, for 16 heads that share a KV head.

#include "backends/cuda/device/op_cache.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kKeys = 32;  // of a tile
constexpr int kStages = 3;
constexpr int kHeads = 16;
constexpr int kScoreWarps = kKeys / 8;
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

// The running softmax of a block, with scores as powers of two. Lane 4g + t of a warp has heads g (x, y) and g + 8, and
// channels 2t and 2t + 1 of each eight of the warp's.
template <int kDim, bool kIsGqa = false>
class Attender {
 public:
  static constexpr int kValuesAt = kIsGqa ? 2 * kDim : 0;      // in a row
  static constexpr int kRowBytes = kValuesAt + 2 * kDim + 16;  // the padding puts rows on different banks
  static constexpr int kKeysAt = kHeads * kRowBytes;
  static constexpr int kWeightsAt = kKeysAt + kStages * kKeys * kRowBytes;
  static constexpr int kPlacesAt = kWeightsAt + kHeads * kWeightRowBytes;
  static constexpr int kBytes = kPlacesAt + kRoundEntries * sizeof(int);

  // A sink, or the output so far, is a first term of weight 1 in the block that leads.
  NYBBLE_DEVICE Attender(const SparseMlaArgs& args, int row, uint8_t* shared, bool leads)
      : args_(args), row_(row), shared_(shared) {
    if (const int head = threadIdx.x / 8; head < kHeads) {
      const bool exists = first_head_ + head < end_head_;
      copy_row(head * kRowBytes, args.queries.row<uint16_t>(row) + (exists ? first_head_ + head : 0) * kDim, exists);
    }
    const int low = min(first_head_ + lane_ / 4, args.heads - 1);
    const int high = min(low + 8, args.heads - 1);
    if (leads && args.sinks != nullptr) {
      totals_ = {1, 1, 1, 1};
      highest_ = {args.sinks[low], args.sinks[high]};
    }
    if (leads && args.so_far.data != nullptr) {
      const float* lows = args.so_far.row<float>(row) + low * (kDim + 1);
      const float* highs = args.so_far.row<float>(row) + high * (kDim + 1);
      totals_ = {1, 1, 1, 1};
      highest_ = {lows[kDim], highs[kDim]};
#pragma unroll
      for (int n = 0; n < kChannelTiles; ++n)
        sums_[n] = {lows[channel(n)], lows[channel(n) + 1], highs[channel(n)], highs[channel(n) + 1]};
    }
  }

  NYBBLE_DEVICE void attend(const RowsCache& cache, const int* places, int count, bool is_first) {
#pragma unroll 1
    for (int tile = 1 - kStages; tile < 0 || tile * kKeys < count; ++tile) {
      if (tile >= 0) {
        wait_for_copies<kStages - 2>();
        __syncthreads();
      }
      const int fetched = tile + kStages - 1;
      if (const int key = fetched * kKeys + threadIdx.x / 8; fetched * kKeys < count) {
        const int to = kKeysAt + (fetched % kStages * kKeys + threadIdx.x / 8) * kRowBytes;
        const uint16_t* from = cache.at(places[min(key, count - 1)]) + kv_head_ * kDim;
        copy_row(to, from, key < count);
        if (kIsGqa) copy_row(to + kValuesAt, from + args_.kv_heads * kDim, key < count);
      }
      commit_copies();
      // Only now, so that the first copies did not wait for what the constructor loads.
      if (is_first && tile == -1)
        highest_ = {fmaxf(highest_.x * kLog2E, kNoScore), fmaxf(highest_.y * kLog2E, kNoScore)};
      if (tile < 0) continue;
      const uint32_t keys = shared_address(shared_) + kKeysAt + tile % kStages * kKeys * kRowBytes;
      weigh(keys, count - tile * kKeys);
      add_values(keys + kValuesAt);
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  // Each block leaves its sums where its queries and keys were, and then finishes some heads from those of all.
  NYBBLE_DEVICE void finish(int rank, const float2* turns) const {
    constexpr int kStride = kDim + 8;  // after a head's sums come its highest score and its total
    auto* parts = reinterpret_cast<float*>(shared_);
    const auto put = [&](int at, float2 low, float2 high) {
      *reinterpret_cast<float2*>(parts + lane_ / 4 * kStride + at) = low;
      *reinterpret_cast<float2*>(parts + (lane_ / 4 + 8) * kStride + at) = high;
    };
#pragma unroll
    for (int n = 0; n < kChannelTiles; ++n) put(channel(n), {sums_[n].x, sums_[n].y}, {sums_[n].z, sums_[n].w});
    if (channel(0) == 0) put(kDim, {highest_.x, totals_.x}, {highest_.y, totals_.z});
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
        if (other >= args_.splits) continue;
        const auto* part = static_cast<const float*>(__cluster_map_shared_rank(parts + head * kStride, other));
        softmaxes[other] = *reinterpret_cast<const float2*>(part + kDim);
        sums[other] = *reinterpret_cast<const float4*>(part + at);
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
      if (first_head_ + head < end_head_) write(first_head_ + head, at, sum, highest, total, turns);
    }
    // No block may end while another reads it.
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }

 private:
  static constexpr int kChannelTiles = kDim / 8 / kWarps;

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
    __shared__ __align__(16) float tops[kHeads][kScoreWarps];
    float4 scores = {};
    if (warp_ < kScoreWarps) {
      const uint32_t queries = shared_address(shared_) + lane_ % 16 * kRowBytes + lane_ / 16 * 16;
      const uint32_t own_keys = keys + (8 * warp_ + lane_ % 8) * kRowBytes + lane_ / 8 * 16;
      float4 chains[4] = {};
#pragma unroll
      for (int step = 0; step < kDim / 32; ++step) {
        const uint4 key = load_matrices(own_keys + 64 * step);
        multiply_add(chains[step % 2], load_matrices(queries + 64 * step), key.x, key.y);
        multiply_add(chains[2 + step % 2], load_matrices(queries + 64 * step + 32), key.z, key.w);
      }
#pragma unroll
      for (const float4& chain : chains) scores += chain;
      const auto scaled = [&](float score, int next) {
        return 8 * warp_ + lane_ % 4 * 2 + next < count ? score * (args_.score_scale * kLog2E) : -INFINITY;
      };
      scores = {scaled(scores.x, 0), scaled(scores.y, 1), scaled(scores.z, 0), scaled(scores.w, 1)};
      const float2 top = {reduce_lanes(fmaxf(scores.x, scores.y), 4, Larger()),
                          reduce_lanes(fmaxf(scores.z, scores.w), 4, Larger())};
      if (lane_ % 4 < 2) tops[lane_ / 4 + lane_ % 4 * 8][warp_] = lane_ % 4 == 0 ? top.x : top.y;
    }
    __syncthreads();

    float2 top = highest_;
#pragma unroll
    for (int i = 0; i < kScoreWarps; ++i)
      top = {fmaxf(top.x, tops[lane_ / 4][i]), fmaxf(top.y, tops[lane_ / 4 + 8][i])};
    if (warp_ < kScoreWarps) {
      auto* to =
          reinterpret_cast<uint32_t*>(shared_ + kWeightsAt + lane_ / 4 * kWeightRowBytes) + 4 * warp_ + lane_ % 4;
      to[0] = make_pair(exp2f(scores.x - top.x), exp2f(scores.y - top.x));
      to[8 * kWeightRowBytes / 4] = make_pair(exp2f(scores.z - top.y), exp2f(scores.w - top.y));
    }
    const float2 kept = {exp2f(highest_.x - top.x), exp2f(highest_.y - top.y)};
    const auto shrink = [&](float4& sum) { sum = {sum.x * kept.x, sum.y * kept.x, sum.z * kept.y, sum.w * kept.y}; };
    highest_ = top;
    shrink(totals_);
#pragma unroll
    for (float4& sum : sums_) shrink(sum);
    __syncthreads();
  }

  NYBBLE_DEVICE void add_values(uint32_t keys) {
    constexpr uint32_t kOnes = 0x3F803F80;
    const uint32_t own_weights = shared_address(shared_) + kWeightsAt + lane_ % 16 * kWeightRowBytes + lane_ / 16 * 16;
    const uint4 weights[] = {load_matrices(own_weights), load_matrices(own_weights + 32)};
    multiply_add(totals_, weights[0], kOnes, kOnes);
    multiply_add(totals_, weights[1], kOnes, kOnes);
#pragma unroll
    for (int n = 0; n < kChannelTiles; ++n) {
      const uint4 values = load_matrices_transposed(keys + lane_ * kRowBytes + (warp_ * kChannelTiles + n) * 16);
      multiply_add(sums_[n], weights[0], values.x, values.y);
      multiply_add(sums_[n], weights[1], values.z, values.w);
    }
  }

  // Four channels from `at` on.
  NYBBLE_DEVICE void write(int head, int at, const float4& sum, float highest, float total, const float2* turns) const {
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    const float4 four = {sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse};
    if (args_.output.type == Element::kF32) {
      float* to = args_.output.row<float>(row_) + head * (kDim + 1) + at;
      to[0] = four.x;
      to[1] = four.y;
      to[2] = four.z;
      to[3] = four.w;
      if (at == 0) to[kDim] = (highest + __log2f(total)) * (1 / kLog2E);
      return;
    }
    const auto packed = [&](int next, float2 two) {
      if (const unsigned pair = at / 2 + next - args_.turn.first_pair; pair < args_.turn.pairs)
        two = turned(two, turns[pair]);
      return make_pair(two.x, two.y);
    };
    *reinterpret_cast<uint2*>(args_.output.row<uint16_t>(row_) + head * kDim + at) =
        make_uint2(packed(0, {four.x, four.y}), packed(1, {four.z, four.w}));
  }

  const SparseMlaArgs& args_;
  int row_;
  uint8_t* shared_;
  int warp_ = threadIdx.x / kWarp;
  int lane_ = threadIdx.x % kWarp;
  int kv_head_ = kIsGqa ? blockIdx.z : 0;
  int group_ = kIsGqa ? args_.heads / args_.kv_heads : args_.heads;
  int first_head_ = kv_head_ * group_ + blockIdx.y * kHeads;
  int end_head_ = (kv_head_ + 1) * group_;
  float4 sums_[kChannelTiles] = {};
  float4 totals_ = {};  // the product with a column of ones
  float2 highest_ = {kNoScore, kNoScore};
};

template <int kDim, bool kIsGqa = false>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla(const __grid_constant__ SparseMlaArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  __shared__ float2 turns[kMaxTurnedPairs];
  let_next_kernel_start();
  const int row = blockIdx.x / args.splits;
  const int rank = blockIdx.x % args.splits;
  const RowsCache cache(args.cache, row);
  if (threadIdx.x < args.turn.pairs) turns[threadIdx.x] = turn_of(args.turn, cache.position, threadIdx.x);
  const int candidates = candidates_of(args, cache);
  auto* places = reinterpret_cast<int*>(shared + Attender<kDim, kIsGqa>::kPlacesAt);
  if (args.listed.data != nullptr) wait_for_last_kernel();
  int count = list_places(args, cache, row, 0, candidates, places);
  wait_for_last_kernel();

  Attender<kDim, kIsGqa> attender(args, row, shared, rank == 0);
#pragma unroll 1
  for (int first = 0;;) {
    const int share = round_up(ceil_div(count, args.splits), kKeys);
    attender.attend(cache, places + rank * share, min(share, count - rank * share), first == 0);
    first += kRoundEntries;
    if (first >= candidates) break;
    count = list_places(args, cache, row, first, candidates, places);
  }
  attender.finish(rank, turns);
  if (rank == args.splits - 1 && blockIdx.y == 0 && blockIdx.z == 0) cache.store_own();
}

// How many blocks may share out the entries of each of `count` groups of heads. Clusters cannot use every
// multiprocessor.
int splits_for(const Queue& queue, int count) {
  const int room = queue.multiprocessors * 7 / 8 / count;
  if (queue.batch_invariant || room < kMaxSplits / 2) return 1;
  return room < kMaxSplits ? kMaxSplits / 2 : kMaxSplits;
}

}  // namespace

cudaError_t launch_sparse_gqa(const Queue& queue, SparseMlaArgs args, int rows) {
  const int head_groups = ceil_div(args.heads / args.kv_heads, kHeads);
  args.splits = splits_for(queue, rows * head_groups * args.kv_heads);
  return launch_in_clusters(queue, sparse_mla<kSparseGqaDim, true>,
                            dim3(rows * args.splits, head_groups, args.kv_heads), args.splits, kThreads,
                            Attender<kSparseGqaDim, true>::kBytes, args);
}

cudaError_t launch_sparse_mla(const Queue& queue, SparseMlaArgs args, int rows) {
  const int head_groups = ceil_div(args.heads, kHeads);
  args.splits = splits_for(queue, rows * head_groups);
  if (args.splits == 1) return launch_sparse_mla_warpgroups(queue, args, rows);
  const bool is_short = args.listed.data == nullptr && args.window > 0 && args.window <= kMaxSplits / 2 * kKeys;
  if (is_short) args.splits = kMaxSplits / 2;
  const bool is_plain = args.cache.fresh.columns == kPlainLatent;
  return launch_in_clusters(queue, is_plain ? sparse_mla<kPlainLatent> : sparse_mla<kLatentWithRope>,
                            dim3(rows * args.splits, head_groups), args.splits, kThreads,
                            is_plain ? Attender<kPlainLatent>::kBytes : Attender<kLatentWithRope>::kBytes, args);
}

}  // namespace nybble::cuda
