// MLA over chosen entries of a latent cache on Hopper's wgmma, for many rows. Each row has entries of its own, so a
// block takes 64 heads of one row. The warpgroup that fills the ring gathers 64 candidates at a time, skips those runs
// of which none is seen, and ends with an empty one. The tensor cores bound a long list, and the reading and writing of
// the heads a short one.

#include "backends/cuda/device/latent_runs.cuh"
#include "backends/cuda/device/op_cache.cuh"

namespace nybble::cuda::latent {
namespace {

// After the ring.
struct Notes {
  uint32_t seen[2][2];  // by stage, a bit for each key of each half
  float2 turns[kMaxTurnedPairs];
};

template <int kDim>
NYBBLE_DEVICE Notes& notes_in(uint8_t* shared) {
  return *reinterpret_cast<Notes*>(shared + Ring<kDim>::kBytes);
}

NYBBLE_DEVICE int heads_of_block(const SparseMlaArgs& args) { return min(kRows, args.heads - blockIdx.y * kRows); }

// The outputs overwrite the ring, once all three warpgroups are done with it.
NYBBLE_DEVICE void leave_ring() { asm volatile("bar.arrive 6, 384;" ::: "memory"); }
NYBBLE_DEVICE void wait_until_ring_is_left() { asm volatile("bar.sync 6, 384;" ::: "memory"); }

template <int kDim>
NYBBLE_DEVICE void gather(const SparseMlaArgs& args, const RowsCache& cache, uint8_t* shared,
                          RingCursor<Ring<kDim>> ring) {
  using Shape = Ring<kDim>;
  const int existing = cache.entries();
  const int candidates = candidates_of(args, cache);
  const float* list = args.listed.data == nullptr ? nullptr : args.listed.row<float>(blockIdx.x);
  if (list != nullptr && kWarp * threadIdx.x < candidates)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(list + kWarp * threadIdx.x));
#pragma unroll 1
  for (int head = threadIdx.x / 8; head < kRows; head += kWarpgroup / 8) {
    const bool exists = head < heads_of_block(args);
    copy_row<Shape>(ring.base + Shape::kQueriesAt, head,
                    args.queries.row<uint16_t>(blockIdx.x) + (exists ? blockIdx.y * kRows + head : 0) * kDim, exists);
  }
#pragma unroll 1
  for (int first = 0;; first += kRows) {
    // Every warp looks up the whole run.
    int places[2];
    uint32_t seen[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first + half * kOwnKeys + threadIdx.x % kWarp;
      const float entry = index >= candidates ? -1 : (list != nullptr ? list[index] : existing - candidates + index);
      const bool is_seen = entry >= 0 && entry < existing;
      places[half] = is_seen ? cache.place_of(static_cast<int>(entry)) : 0;
      seen[half] = __ballot_sync(kAllLanes, is_seen);
    }
    const bool ends = first >= candidates;
    if (!ends && (seen[0] | seen[1]) == 0) continue;
    ring.wait_until_emptied();
    if (threadIdx.x == 0) {
      *reinterpret_cast<uint2*>(notes_in<kDim>(shared).seen[ring.stage]) = make_uint2(seen[0], seen[1]);
      arrive(ring.filled());
    }
#pragma unroll
    for (int start = 0; start < kRows && !ends; start += kWarpgroup / 8) {
      const int key = start % kOwnKeys + threadIdx.x / 8;
      copy_row<Shape>(ring.data(), start + threadIdx.x / 8,
                      cache.at(__shfl_sync(kAllLanes, places[start / kOwnKeys], key)),
                      (seen[start / kOwnKeys] >> key & 1) != 0);
    }
    arrive_after_copies(ring.filled());
    if (ends) break;
    ring.advance();
  }
  commit_copies();
  wait_for_copies<0>();
  leave_ring();
  if (blockIdx.y == 0) cache.store_own(kWarpgroup);
}

// Lane 4g + t of a warp has its heads g and g + 8. A lane's totals are of its own keys alone.
template <int kEights>
struct Softmax {
  float4 sums[kEights];
  float highest[2];
  float total[2];
};

// A sink, or the output so far, is a first term of weight 1.
template <int kDim, int kEights>
NYBBLE_DEVICE void start(const SparseMlaArgs& args, int own_head, int channel, Softmax<kEights>& state) {
  const int low = min(blockIdx.y * kRows + own_head, args.heads - 1);
  const int high = min(low + 8, args.heads - 1);
  const bool continues = args.so_far.data != nullptr;
  float2 first = {kNoScore, kNoScore};
  if (args.sinks != nullptr) first = {args.sinks[low], args.sinks[high]};
#pragma unroll
  for (int n = 0; n < kEights; ++n) state.sums[n] = {};
  if (continues) {
    const float* lows = args.so_far.row<float>(blockIdx.x) + low * (kDim + 1);
    const float* highs = args.so_far.row<float>(blockIdx.x) + high * (kDim + 1);
    first = {lows[kDim], highs[kDim]};
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      const int at = channel + 8 * n;
      state.sums[n] = {lows[at], lows[at + 1], highs[at], highs[at + 1]};
    }
  }
  state.highest[0] = fmaxf(first.x * kLog2E, kNoScore);
  state.highest[1] = fmaxf(first.y * kLog2E, kNoScore);
  state.total[0] = state.total[1] = channel == 0 && (continues || args.sinks != nullptr) ? 1 : 0;
}

NYBBLE_DEVICE void meet_both_warpgroups() { asm volatile("bar.sync 5, 256;" ::: "memory"); }

// The block's outputs are one run of memory. They go there through the ring's, so that the stores are whole lines.
template <int kDim, int kEights>
NYBBLE_DEVICE void stage_outputs(const SparseMlaArgs& args, uint8_t* shared, int own_head, int channel,
                                 const Softmax<kEights>& state) {
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const float total = reduce_lanes(state.total[query], 4, Add());
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    const auto pair_at = [&](int n) {
      const float4& sum = state.sums[n];
      return query == 0 ? float2{sum.x * inverse, sum.y * inverse} : float2{sum.z * inverse, sum.w * inverse};
    };
    if (args.output.type == Element::kF32) {
      float* to = reinterpret_cast<float*>(shared) + (own_head + 8 * query) * (kDim + 1);
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        to[channel + 8 * n] = pair_at(n).x;
        to[channel + 8 * n + 1] = pair_at(n).y;
      }
      if (channel == 0) to[kDim] = (state.highest[query] + __log2f(total)) * (1 / kLog2E);
    } else {
      uint32_t* to = reinterpret_cast<uint32_t*>(shared) + (own_head + 8 * query) * (kDim + 8) / 2 + channel / 2;
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        const unsigned pair = channel / 2 + 4 * n - args.turn.first_pair;
        const float2 two = pair < args.turn.pairs ? turned(pair_at(n), notes_in<kDim>(shared).turns[pair]) : pair_at(n);
        to[4 * n] = make_pair(two.x, two.y);
      }
    }
  }
}

template <int kDim>
NYBBLE_DEVICE void store_outputs(const SparseMlaArgs& args, const uint8_t* shared) {
  const int thread = threadIdx.x - kWarpgroup;
  const auto* staged = reinterpret_cast<const uint4*>(shared);
  if (args.output.type == Element::kF32) {
    float* to = args.output.row<float>(blockIdx.x) + blockIdx.y * kRows * (kDim + 1);
    const int count = heads_of_block(args) * (kDim + 1);
#pragma unroll 4
    for (int i = thread; i < count / 4; i += 2 * kWarpgroup) reinterpret_cast<uint4*>(to)[i] = staged[i];
    if (const int last = count / 4 * 4 + thread; last < count) to[last] = reinterpret_cast<const float*>(shared)[last];
    return;
  }
  auto* to = reinterpret_cast<uint4*>(args.output.row<uint16_t>(blockIdx.x) + blockIdx.y * kRows * kDim);
#pragma unroll 4
  for (int i = thread; i < heads_of_block(args) * (kDim / 8); i += 2 * kWarpgroup) to[i] = staged[i + i / (kDim / 8)];
}

template <int kDim, int kHalf>
NYBBLE_DEVICE void attend(const SparseMlaArgs& args, uint8_t* shared, RingCursor<Ring<kDim>> ring) {
  using Shape = Ring<kDim>;
  constexpr int kFirstChannel = Shape::first_panel(kHalf) * kLatentSlice;
  const int thread = threadIdx.x % kWarpgroup;
  const int own_head = thread / kWarp * 16 + thread % kWarp / 4;
  const int channel = kFirstChannel + thread % 4 * 2;
  Softmax<8 * Shape::own_panels(kHalf)> state;
  start<kDim>(args, own_head, channel, state);
#pragma unroll 1
  for (;; ring.advance()) {
    ring.wait_until_filled();
    // Only the lane that will give the stage back reads it, so the barrier alone orders that before the next write.
    uint2 halves = {};
    if (thread % kWarp == 0) halves = *reinterpret_cast<const uint2*>(notes_in<kDim>(shared).seen[ring.stage]);
    if (__all_sync(kAllLanes, (halves.x | halves.y) == 0)) break;
    const uint32_t seen = __shfl_sync(kAllLanes, kHalf == 0 ? halves.x : halves.y, 0) >> thread % 4 * 2;
    attend_run<kHalf>(state, shared, ring, thread, args.score_scale * kLog2E, [&](float4(&scores)[kOwnKeys / 8]) {
      const auto shown = [&](float score, int key) { return (seen >> key & 1) != 0 ? score : -INFINITY; };
#pragma unroll
      for (int i = 0; i < kOwnKeys / 8; ++i) {
        const float4& own = scores[i];
        scores[i] = {shown(own.x, 8 * i), shown(own.y, 8 * i + 1), shown(own.z, 8 * i), shown(own.w, 8 * i + 1)};
      }
    });
  }
  let_next_kernel_start();
  const float2 other_total = trade<Shape>(shared, kHalf, thread, {state.total[0], state.total[1]});
  state.total[0] += other_total.x;
  state.total[1] += other_total.y;
  wait_until_ring_is_left();
  stage_outputs<kDim>(args, shared, own_head, channel, state);
}

template <int kDim>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) sparse_mla_warpgroups(const __grid_constant__ SparseMlaArgs args) {
  static_assert(kRows * (kDim + 1) * sizeof(float) <= Ring<kDim>::kWeightsAt);
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  const auto ring = RingCursor<Ring<kDim>>::start(ring_memory, kWarpgroup + 1, 2 * kWarpgroup / kWarp);
  const RowsCache cache(args.cache, blockIdx.x);
  if (const unsigned pair = threadIdx.x - kWarpgroup; pair < args.turn.pairs)
    notes_in<kDim>(ring_memory).turns[pair] = turn_of(args.turn, cache.position, pair);
  wait_for_last_kernel();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    shrink_registers<40>();
    return gather<kDim>(args, cache, ring_memory, ring);
  }
  grow_registers<232>();
  warpgroup == 1 ? attend<kDim, 0>(args, ring_memory, ring) : attend<kDim, 1>(args, ring_memory, ring);
  meet_both_warpgroups();
  store_outputs<kDim>(args, ring_memory);
}

template <int kDim>
cudaError_t launch_with(const Queue& queue, const SparseMlaArgs& args, int rows) {
  return launch(queue, sparse_mla_warpgroups<kDim>, dim3(rows, ceil_div(args.heads, kRows)), 3 * kWarpgroup,
                Ring<kDim>::kBytes + sizeof(Notes), args);
}

}  // namespace
}  // namespace nybble::cuda::latent

namespace nybble::cuda {

cudaError_t launch_sparse_mla_warpgroups(const Queue& queue, const SparseMlaArgs& args, int rows) {
  return args.cache.fresh.columns == kPlainLatent ? latent::launch_with<kPlainLatent>(queue, args, rows)
                                                  : latent::launch_with<kLatentWithRope>(queue, args, rows);
}

}  // namespace nybble::cuda
