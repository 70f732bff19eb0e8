// Attention over a latent cache of 576 channels on Hopper's wgmma.
//
// The queries of a sequence are numbered [token][head], and a block takes 64, as latent_runs.cuh describes. Runs are
// taken in order from key 0, so a query's bits do not depend on how its prompt was cut.
//
// This is MLA's absorbed form. All 64 queries share each key that is read, so the tensor cores bound a prompt.

#include "backends/cuda/device/latent_runs.cuh"

namespace nybble::cuda {
namespace {

using namespace latent;
using MlaRing = Ring<kWidestLatent>;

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

// Rows from `count` on become zeros.
NYBBLE_DEVICE void copy_rows(uint32_t to, int count, const auto& row_at) {
#pragma unroll
  for (int first = 0; first < kRows; first += kWarpgroup / 8) {
    const int row = first + threadIdx.x / 8;
    copy_row<MlaRing>(to, row, row_at(min(row, count - 1)), row < count);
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

template <int kHalf>
NYBBLE_DEVICE void attend(const AttentionArgs& args, const Queries& queries, uint8_t* shared, RingCursor<MlaRing> ring,
                          int thread) {
  constexpr int kOwnChannels = MlaRing::own_panels(kHalf) * kLatentSlice;
  constexpr int kFirstChannel = MlaRing::first_panel(kHalf) * kLatentSlice;
  const int lane = thread % kWarp;
  const int own = queries.own.begin + thread / kWarp * 16 + lane / 4;
  const auto token_of = [&](int query) { return min(own + 8 * query, queries.own.end - 1) / args.shape.heads; };
  const int positions[2] = {queries.span.first_position + token_of(0), queries.span.first_position + token_of(1)};
  const float scale = args.score_scale * kLog2E;
  AttentionWarp<uint16_t, kOwnChannels> state;
#pragma unroll 1
  for (int first = kHalf * kOwnKeys; first < queries.keys + kHalf * kOwnKeys; first += kRows, ring.advance()) {
    ring.wait_until_filled();
    attend_run<kHalf>(state, shared, ring, thread, scale, [&](float4(&scores)[kOwnKeys / 8]) {
      if (__any_sync(kAllLanes, first + kOwnKeys > positions[0] + 1))
        hide_keys(args, scores, positions, first + lane % 4 * 2);
    });
  }

  let_next_kernel_start();
  const float2 other_total = trade<MlaRing>(shared, kHalf, thread, {state.total[0], state.total[1]});
  state.total[0] += other_total.x;
  state.total[1] += other_total.y;
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    state.write(args, query, own + 8 * query < queries.own.end, queries.span.first_row + token_of(query),
                (own + 8 * query) % args.shape.heads, kFirstChannel, lane);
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
  return launch(queue, attend_mla_warpgroups, tiles.size() * of_a_tile, 3 * kWarpgroup, MlaRing::kBytes, args,
                tiles.begin, of_a_tile);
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
