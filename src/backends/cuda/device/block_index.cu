// The index of block-sparse attention: one kernel scores the blocks of each row, and one keeps the best. A block's
// score is the highest dot product of an index query with its index keys, taken on mma from a paged cache of their own.
// Scoring reads all of a sequence's index keys, so its time grows with the context; choosing makes a pass over the
// scores for each block that it keeps.

#include <algorithm>

#include "backends/cuda/device/kv_cache.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kCopiedBlocks = 1024;
template <bool kPrompts>
constexpr int kBlockQueries = kPrompts ? 64 : 8;

// Index queries are numbered [row][KV head].
NYBBLE_DEVICE uint32_t* keys_of(const AttentionArgs& args, int query_in_slab) {
  return args.index.block_keys + static_cast<size_t>(query_in_slab) * args.index.max_blocks;
}

// Unlike fmaxf, it keeps a NaN, which ranks highest.
NYBBLE_DEVICE float higher(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Up to 8 * kEights index queries of one sequence, in shared memory as operands B: [32 channels][eight queries][lane].
// A lane has eight consecutive channels of both sides, which only reorders the terms of each sum.
template <int kEights>
class IndexQueries {
 public:
  // The whole block calls this.
  NYBBLE_DEVICE IndexQueries(const AttentionArgs& args, const SequenceSpan& span, Range queries, uint4* shared)
      : args_(args), span_(span), queries_(queries), operands_(shared + threadIdx.x % kWarp) {
    const int lane = threadIdx.x % kWarp;
    for (int i = threadIdx.x / kWarp; i < args.index.channels / 32 * kEights; i += kWarps) {
      const int query = min(queries.begin + i % kEights * 8 + lane / 4, queries.end - 1);
      copy_async(shared_address(operands_ + i * kWarp),
                 index_query_at(args, 0, query) + (i / kEights * 4 + lane % 4) * 8);
    }
    commit_copies();
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i)
      positions_[i] = position_of(span, min(query_of(i), queries.end - 1) / args.shape.kv_heads);
    wait_for_copies<0>();
    __syncthreads();
  }

  // A warp takes a block's keys, 16 at a time.
  NYBBLE_DEVICE void score(int block, Range keys, int slab_start) const {
    const int lane = threadIdx.x % kWarp;
    float best[2 * kEights];
#pragma unroll
    for (float& score : best) score = -INFINITY;
#pragma unroll 1
    for (int first = keys.begin; first < keys.end; first += 16) {
      // Keys past the last repeat it.
      const int upper = min(first + lane / 4, keys.end - 1);
      const int lower = min(first + lane / 4 + 8, keys.end - 1);
      float4 scores[kEights] = {};
      multiply(upper, lower, scores);
#pragma unroll
      for (int i = 0; i < 2 * kEights; ++i) {
        const float4& own = scores[i / 2];
        if (upper <= positions_[i]) best[i] = higher(best[i], i % 2 == 0 ? own.x : own.y);
        if (lower <= positions_[i]) best[i] = higher(best[i], i % 2 == 0 ? own.z : own.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
#pragma unroll
      for (int distance = 4; distance < kWarp; distance *= 2)
        best[i] = higher(best[i], __shfl_xor_sync(kAllLanes, best[i], distance));
      if (lane < 4 && query_of(i) < queries_.end && keys.begin <= positions_[i])
        keys_of(args_, query_of(i) - slab_start)[block] = args_.shape.index.key_of(best[i], block, positions_[i]);
    }
  }

 private:
  NYBBLE_DEVICE int query_of(int i) const { return queries_.begin + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  NYBBLE_DEVICE void multiply(int upper, int lower, float4 (&scores)[kEights]) const {
    constexpr int kHeld = 4;
    const auto* upper_key = reinterpret_cast<const uint4*>(index_key_at(args_, span_, upper)) + threadIdx.x % 4;
    const auto* lower_key = reinterpret_cast<const uint4*>(index_key_at(args_, span_, lower)) + threadIdx.x % 4;
    const int steps = args_.index.channels / 32;
#pragma unroll 1
    for (int before = 0; before < steps; before += kHeld) {
      uint4 a[kHeld];
      uint4 b[kHeld];
#pragma unroll
      for (int step = 0; step < kHeld; ++step) {
        a[step] = upper_key[4 * min(before + step, steps - 1)];
        b[step] = lower_key[4 * min(before + step, steps - 1)];
      }
#pragma unroll
      for (int step = 0; step < kHeld; ++step) {
        if (before + step >= steps) break;
#pragma unroll
        for (int i = 0; i < kEights; ++i) {
          const uint4 q = operands_[((before + step) * kEights + i) * kWarp];
          multiply_add(scores[i], {a[step].x, b[step].x, a[step].y, b[step].y}, q.x, q.y);
          multiply_add(scores[i], {a[step].z, b[step].z, a[step].w, b[step].w}, q.z, q.w);
        }
      }
    }
  }

  const AttentionArgs& args_;
  const SequenceSpan& span_;
  Range queries_;
  const uint4* operands_;
  int positions_[2 * kEights];  // of the queries whose scores the lane has
};

NYBBLE_DEVICE void prefetch_keys(const AttentionArgs& args, const SequenceSpan& span, Range keys) {
  constexpr int kLineChannels = 64;
#pragma unroll 4
  for (int key = keys.begin + threadIdx.x % kWarp; key < keys.end; key += kWarp) {
    const uint16_t* own = index_key_at(args, span, key);
#pragma unroll 1
    for (int channel = 0; channel < args.index.channels; channel += kLineChannels) prefetch_line(own + channel);
  }
}

// Block x takes one of the step's tiles, as far as it lies in the slab's rows, and z some of its queries. The blocks in
// y and their warps take turns at the sequence's blocks of keys. A row that attends alone is the only reader of those,
// and so asks for a whole block at once.
template <bool kPrompts>
__global__ void __launch_bounds__(kWarps* kWarp) score_blocks(const __grid_constant__ AttentionArgs args, Range slab) {
  constexpr int kEights = kBlockQueries<kPrompts> / 8;
  extern __shared__ uint4 shared[];
  let_next_kernel_start();
  const BlockIndex& index = args.shape.index;
  const int heads = args.shape.kv_heads;
  const QueryTile tile = args.step.tiles[(kPrompts ? 0 : args.step.query_tiles) + blockIdx.x];
  const SequenceSpan span = args.step.sequences[tile.sequence];
  const int end_row = min(slab.end, span.first_row + min(span.rows, tile.first + (kPrompts ? kQueryTileRows : 1)));
  const int first_query = max(slab.begin, span.first_row + tile.first) * heads + blockIdx.z * 8 * kEights;
  const Range own = {first_query, min(end_row * heads, first_query + 8 * kEights)};
  const int keys = position_of(span, (own.end - 1) / heads) + 1;
  const int first_block = blockIdx.y * kWarps + threadIdx.x / kWarp;
  if (own.size() <= 0 || ceil_div(keys, index.block) <= index.kept_blocks || blockIdx.y * kWarps * index.block >= keys)
    return wait_for_last_kernel();
  const auto keys_in = [&](int block) { return Range{block * index.block, min(keys, (block + 1) * index.block)}; };

  if (!kPrompts) prefetch_keys(args, span, keys_in(first_block));
  wait_for_last_kernel();
  const IndexQueries<kEights> queries(args, span, own, shared);
#pragma unroll 1
  for (int block = first_block; block * index.block < keys; block += gridDim.y * kWarps) {
    if (!kPrompts) prefetch_keys(args, span, keys_in(block + gridDim.y * kWarps));
    queries.score(block, keys_in(block), slab.begin * heads);
  }
}

template <bool kPrompts>
cudaError_t launch_scores(const Queue& queue, const AttentionArgs& args, Range slab) {
  const int tiles = kPrompts ? args.step.query_tiles : args.step.decoding;
  if (tiles == 0) return cudaSuccess;
  const int tile_rows = kPrompts ? kQueryTileRows : 1;
  const int parts = ceil_div(tile_rows * args.shape.kv_heads, kBlockQueries<kPrompts>);
  const int busy = std::min(tiles, ceil_div(slab.size(), tile_rows)) * parts;
  const int splits = std::min(ceil_div(8 * queue.multiprocessors, busy), ceil_div(args.index.max_blocks, kWarps));
  return launch(queue, score_blocks<kPrompts>, dim3(tiles, splits, parts), kWarps * kWarp,
                sizeof(uint16_t) * kBlockQueries<kPrompts> * args.index.channels, args, slab);
}

// A warp for each row and KV head.
__global__ void __launch_bounds__(kWarp) keep_blocks(const AttentionArgs args, int first_row) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const BlockIndex& index = args.shape.index;
  const int row = first_row + blockIdx.x;
  const int blocks = position_of(span_of(args, row), row) / index.block + 1;
  int32_t* kept = kept_blocks_at(args, row, blockIdx.y);
  uint32_t* keys = keys_of(args, blockIdx.x * args.shape.kv_heads + blockIdx.y);
  // Each pass would wait for the L2 cache.
  __shared__ uint32_t copy[kCopiedBlocks];
  if (blocks > index.kept_blocks && blocks <= kCopiedBlocks) {
#pragma unroll 4
    for (int block = threadIdx.x; block < blocks; block += kWarp) copy[block] = keys[block];
    keys = copy;
  }
  for (int place = 0; place < index.kept_blocks; ++place) {
    const int block = blocks > index.kept_blocks ? take_best(keys, blocks, threadIdx.x) : place < blocks ? place : -1;
    if (threadIdx.x == 0) kept[place] = block;
  }
}

}  // namespace

cudaError_t launch_block_index(const Queue& queue, const AttentionArgs& args) {
  cudaError_t status = cudaSuccess;
  for (int first = 0; first < args.step.rows && status == cudaSuccess; first += kIndexSlabRows) {
    const int rows = std::min(kIndexSlabRows, args.step.rows - first);
    status = launch_scores<true>(queue, args, {first, first + rows});
    if (status == cudaSuccess) status = launch_scores<false>(queue, args, {first, first + rows});
    if (status == cudaSuccess)
      status = launch(queue, keep_blocks, dim3(rows, args.shape.kv_heads), kWarp, 0, args, first);
  }
  return status;
}

}  // namespace nybble::cuda
