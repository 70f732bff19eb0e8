// Paged attention for heads of 512 channels, on tensor cores.
//
// One warp cannot hold 16 such queries and their sums, so a team of warps shares the channels out in slices. For each
// page they add up their shares of the scores through shared memory, all take the same softmax, and each weighs its own
// slice of the values. Shared memory holds one page, as [keys, values][slice][token][channel]: the next keys load while
// the values are weighed, and the next values while the keys are scored.
//
// Prefill has four teams of two warps, and is bound by their reads of shared memory. Decode has one team of eight, and
// is bound by the reads of the cache.

#include "backends/cuda/device/attention_warp.cuh"
#include "backends/cuda/wide_head_launches.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kProducts = kPageTokens / 8;

template <typename Stored>
constexpr int kHalfPageBytes = sizeof(Stored) * kPageTokens * kWideHead;
template <typename Stored>
constexpr int kSharedBytes = 2 * kHalfPageBytes<Stored> + kThreads * kProducts * sizeof(float4);

// The keys that the queries of a block see.
struct Keys {
  SequenceSpan span;
  int kv_head;
  Range pages;
  int end;
};

template <typename Stored, int kSlices>
class Team {
 public:
  static constexpr int kSlice = kWideHead / kSlices;
  using Warp = AttentionWarp<Stored, kSlice>;

  static NYBBLE_DEVICE int index() { return threadIdx.x / kWarp / kSlices; }
  static NYBBLE_DEVICE int slice() { return threadIdx.x / kWarp % kSlices; }

  // The whole block calls this. `positions` are those of the lane's two queries, and the team sees no key from
  // `own_end` on. Pages are taken in order and shares are added in order, so a query's bits do not depend on the
  // others.
  static NYBBLE_DEVICE void attend(const AttentionArgs& args, const Keys& keys, const int (&positions)[2], int own_end,
                                   uint8_t* shared, Warp& state) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t base = shared_address(shared);
    const uint32_t own_keys = base + slice() * kSliceBytes;
    float4* shares =
        reinterpret_cast<float4*>(shared + 2 * kHalfPageBytes<Stored>) + index() * kSlices * kProducts * kWarp + lane;
    fetch(args, keys, keys.pages.begin, 0, base);
    fetch(args, keys, keys.pages.begin, 1, base);
    for (int page = keys.pages.begin; page < keys.pages.end; ++page) {
      const int first_key = page * kPageTokens;
      const bool sees = first_key < own_end;
      wait_for_copies<1>();
      __syncthreads();
      if (sees) {
        float4 products[kProducts] = {};
        state.score(own_keys, products, lane);
#pragma unroll
        for (int j = 0; j < kProducts; ++j) shares[(slice() * kProducts + j) * kWarp] = products[j];
      }
      wait_for_copies<0>();
      __syncthreads();
      fetch(args, keys, page + 1, 0, base);
      if (sees) {
        float4 products[kProducts] = {};
#pragma unroll
        for (int i = 0; i < kSlices * kProducts; ++i) products[i % kProducts] += shares[i * kWarp];
        const Range visible[2] = {{args.shape.first_visible(positions[0]) - first_key, positions[0] + 1 - first_key},
                                  {args.shape.first_visible(positions[1]) - first_key, positions[1] + 1 - first_key}};
        state.weigh(own_keys + kHalfPageBytes<Stored>, products, args.score_scale, visible, lane);
      }
      __syncthreads();
      fetch(args, keys, page + 1, 1, base);
    }
  }

 private:
  static constexpr int kSliceBytes = kHalfPageBytes<Stored> / kSlices;

  // Half 0 of a page is its keys. Tokens past the end become zeros: they may hold NaN, which no weight would cancel.
  static NYBBLE_DEVICE void fetch(const AttentionArgs& args, const Keys& keys, int page, int half, uint32_t base) {
    constexpr int kChunks = kWideHead / kChunkChannels<Stored>;
    constexpr int kSliceChunks = kChunks / kSlices;
    if (page < keys.pages.end) {
      const int chunk = threadIdx.x % kChunks;
      const Stored* from = page_at<Stored>(args, keys.span, page, keys.kv_head) + half * kPageTokens * kWideHead +
                           chunk * kChunkChannels<Stored>;
      const uint32_t to = base + half * kHalfPageBytes<Stored> + chunk / kSliceChunks * kSliceBytes;
#pragma unroll
      for (int first = 0; first < kPageTokens; first += kThreads / kChunks) {
        const int token = first + threadIdx.x / kChunks;
        copy_async(to + swizzled<Warp::kRowBytes>(token, chunk % kSliceChunks), from + token * kWideHead,
                   page * kPageTokens + token < keys.end ? 16 : 0);
      }
    }
    commit_copies();
  }
};

// A block takes 64 rows of one head, 16 a team.
template <typename Stored>
__global__ void __launch_bounds__(kThreads) attend_wide_prefill(const AttentionArgs args) {
  using Own = Team<Stored, kWarps / (kQueryTileRows / 16)>;
  extern __shared__ __align__(128) uint8_t shared[];
  const int lane = threadIdx.x % kWarp;
  const int head = blockIdx.x % args.shape.heads;
  const QueryTile tile = args.step.tiles[blockIdx.x / args.shape.heads];
  const SequenceSpan span = args.step.sequences[tile.sequence];
  const int end = span.first_position + min(span.rows, tile.first + kQueryTileRows);
  const Keys keys = {
      span,
      head / (args.shape.heads / args.shape.kv_heads),
      {args.shape.first_visible(span.first_position + tile.first) / kPageTokens, ceil_div(end, kPageTokens)},
      end};
  const int first = tile.first + 16 * Own::index();
  const int channel = Own::slice() * Own::kSlice;
  // Rows past the end repeat the last one, and are not written.
  const int rows[2] = {min(first + lane / 4, span.rows - 1), min(first + lane / 4 + 8, span.rows - 1)};

  wait_for_last_kernel();
  typename Own::Warp state;
  state.load_queries(query_at(args, span.first_row + rows[0], head) + channel,
                     query_at(args, span.first_row + rows[1], head) + channel, lane);
  Own::attend(args, keys, {span.first_position + rows[0], span.first_position + rows[1]},
              first < span.rows ? span.first_position + first + 16 : 0, shared, state);
  let_next_kernel_start();
#pragma unroll
  for (int query = 0; query < 2; ++query)
    state.write(args, query, first + lane / 4 + 8 * query < span.rows, span.first_row + rows[query], head, channel,
                lane);
}

// A block takes up to 16 heads of one row that share a KV head. Blocks in z split the pages, and the last to finish
// merges them.
template <typename Stored>
__global__ void __launch_bounds__(kThreads, 2) attend_wide_rows(const AttentionArgs args) {
  using Own = Team<Stored, kWarps>;
  constexpr int kHeadFloats = partial_floats(kWideHead);
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  const int lane = threadIdx.x % kWarp;
  const int row = row_of_block(args);
  const SequenceSpan span = span_of(args, row);
  const int position = position_of(span, row);
  const int group = args.shape.heads / args.shape.kv_heads;
  const int kv_head = blockIdx.y % args.shape.kv_heads;
  const int heads_before = blockIdx.y / args.shape.kv_heads * kHeadsInTile;
  const int first_head = kv_head * group + heads_before;
  const int heads = min(kHeadsInTile, group - heads_before);
  const Range all = {args.shape.first_visible(position) / kPageTokens, position / kPageTokens + 1};
  const int pages_a_split = max(2, ceil_div(all.size(), static_cast<int>(gridDim.z)));
  const int splits = ceil_div(all.size(), pages_a_split);
  const int first_page = all.begin + blockIdx.z * pages_a_split;
  const int channel = Own::slice() * Own::kSlice;

  wait_for_last_kernel();
  if (blockIdx.z >= splits) return;
  typename Own::Warp state;
  state.load_queries(query_at(args, row, first_head + min(lane / 4, heads - 1)) + channel,
                     query_at(args, row, first_head + min(lane / 4 + 8, heads - 1)) + channel, lane);
  Own::attend(args, {span, kv_head, {first_page, min(all.end, first_page + pages_a_split)}, position + 1},
              {position, position}, position + 1, shared, state);

  const int unit = blockIdx.x * gridDim.y + blockIdx.y;
  float* partials = args.partials + static_cast<size_t>(unit) * gridDim.z * kHeadsInTile * kHeadFloats;
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const int head = lane / 4 + 8 * query;
    if (splits == 1) {
      state.write(args, query, head < heads, row, first_head + head, channel, lane);
    } else {
      state.write_partial(query, head < heads, partials + (blockIdx.z * kHeadsInTile + head) * kHeadFloats, channel,
                          kWideHead, lane);
    }
  }
  if (splits == 1 || !arrives_last(args.arrivals + unit, splits)) return;
  for (int i = 4 * threadIdx.x; i < heads * kWideHead; i += 4 * kThreads) {
    const int head = i / kWideHead;
    Partial(partials + head * kHeadFloats, i % kWideHead, kWideHead, splits, kHeadsInTile * kHeadFloats)
        .write(args, row, first_head + head, i % kWideHead);
  }
}

// Under batch invariance a single row is a prefill too, since the two kernels slice the channels differently.
template <typename Stored>
cudaError_t launch_for(const Queue& queue, const AttentionArgs& args) {
  const int single_rows = queue.batch_invariant ? 0 : args.step.decoding;
  if (const int tiles = args.step.query_tiles + args.step.decoding - single_rows; tiles > 0) {
    const cudaError_t status =
        launch(queue, attend_wide_prefill<Stored>, tiles * args.shape.heads, kThreads, kSharedBytes<Stored>, args);
    if (status != cudaSuccess) return status;
  }
  if (single_rows == 0) return cudaSuccess;
  const int head_tiles = args.shape.kv_heads * ceil_div(args.shape.heads / args.shape.kv_heads, kHeadsInTile);
  const dim3 grid(single_rows, head_tiles, key_splits(queue, single_rows * head_tiles));
  return launch(queue, attend_wide_rows<Stored>, grid, kThreads, kSharedBytes<Stored>, args);
}

}  // namespace

cudaError_t launch_wide_attention(const Queue& queue, const AttentionArgs& args) {
  return args.shape.fp8 ? launch_for<uint8_t>(queue, args) : launch_for<uint16_t>(queue, args);
}

}  // namespace nybble::cuda
