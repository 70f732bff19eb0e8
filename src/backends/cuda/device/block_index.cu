// The index of block-sparse attention: one kernel scores the blocks of each row, and one keeps the best. A block's
// score is the highest dot product of an index query with its index keys, taken on mma from a paged cache of their own.
// Scoring reads all of a sequence's index keys, so its time grows with the context; choosing makes a pass over the
// scores for each block that it keeps.

#include <algorithm>

#include "backends/cuda/device/kv_cache.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 4;

// Index queries are numbered [row][KV head].
NYBBLE_DEVICE uint32_t* keys_of(const AttentionArgs& args, int query_in_slab) {
  return args.index.block_keys + static_cast<size_t>(query_in_slab) * args.index.max_blocks;
}

// A warp takes a block, 16 keys at a time, against up to 8 * kEights queries of one sequence. A lane loads eight
// consecutive channels of both sides, which only reorders the terms of each sum.
template <int kEights>
NYBBLE_DEVICE void score_queries(const AttentionArgs& args, const SequenceSpan& span, Range queries, int slab_start) {
  const BlockIndex& index = args.shape.index;
  const int lane = threadIdx.x % kWarp;
  const auto position_at = [&](int query) {
    return position_of(span, min(query, queries.end - 1) / args.shape.kv_heads);
  };
  const int last_position = position_at(queries.end);
  const int blocks = last_position / index.block + 1;
  if (blocks <= index.kept_blocks) return;
  const uint4* operands[kEights];
  int positions[kEights][2];
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    const int first = queries.begin + 8 * i;
    operands[i] = reinterpret_cast<const uint4*>(index_query_at(args, 0, min(first + lane / 4, queries.end - 1)));
    positions[i][0] = position_at(first + lane % 4 * 2);
    positions[i][1] = position_at(first + lane % 4 * 2 + 1);
  }
  for (int block = blockIdx.y * kWarps + threadIdx.x / kWarp; block < blocks; block += gridDim.y * kWarps) {
    const int last = min(last_position, (block + 1) * index.block - 1);
    uint32_t best[kEights][2] = {};
    for (int first = block * index.block; first <= last; first += 16) {
      // Keys past the last repeat it.
      const int upper = min(first + lane / 4, last);
      const int lower = min(first + lane / 4 + 8, last);
      const auto* upper_key = reinterpret_cast<const uint4*>(index_key_at(args, span, upper));
      const auto* lower_key = reinterpret_cast<const uint4*>(index_key_at(args, span, lower));
      float4 scores[kEights] = {};
#pragma unroll 4
      for (int chunk = lane % 4; chunk < args.index.channels / 8; chunk += 4) {
        const uint4 a = upper_key[chunk];
        const uint4 b = lower_key[chunk];
#pragma unroll
        for (int i = 0; i < kEights; ++i) {
          const uint4 q = operands[i][chunk];
          multiply_add(scores[i], {a.x, b.x, a.y, b.y}, q.x, q.y);
          multiply_add(scores[i], {a.z, b.z, a.w, b.w}, q.z, q.w);
        }
      }
      const auto rank = [&](float score, int key, int position) {
        return key <= position ? index.key_of(score, block, position) : 0;
      };
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const auto [even, odd] = positions[i];
        best[i][0] = max(best[i][0], max(rank(scores[i].x, upper, even), rank(scores[i].z, lower, even)));
        best[i][1] = max(best[i][1], max(rank(scores[i].y, upper, odd), rank(scores[i].w, lower, odd)));
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      uint32_t key = best[i / 2][i % 2];
      for (int distance = 4; distance < kWarp; distance *= 2) key = max(key, __shfl_xor_sync(kAllLanes, key, distance));
      const int query = queries.begin + i / 2 * 8 + 2 * lane + i % 2;
      if (lane < 4 && query < queries.end) keys_of(args, query - slab_start)[block] = key;
    }
  }
}

template <int kEights>
__global__ void __launch_bounds__(kWarps* kWarp) score_blocks(const AttentionArgs args, Range slab) {
  let_next_kernel_start();
  wait_for_last_kernel();
  int first = slab.begin + blockIdx.x * 8 * kEights;
  for (const int end = min(slab.end, first + 8 * kEights); first < end;) {
    const SequenceSpan span = span_of(args, first / args.shape.kv_heads);
    const Range queries = {first, min(end, (span.first_row + span.rows) * args.shape.kv_heads)};
    score_queries<kEights>(args, span, queries, slab.begin);
    first = queries.end;
  }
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
    const Range slab = {first * args.shape.kv_heads, (first + rows) * args.shape.kv_heads};
    const bool prompts = args.step.query_tiles > 0;
    const int groups = ceil_div(slab.size(), prompts ? 32 : 8);
    const int splits = std::min(ceil_div(8 * queue.multiprocessors, groups), ceil_div(args.index.max_blocks, kWarps));
    status =
        launch(queue, prompts ? score_blocks<4> : score_blocks<1>, dim3(groups, splits), kWarps * kWarp, 0, args, slab);
    if (status == cudaSuccess)
      status = launch(queue, keep_blocks, dim3(rows, args.shape.kv_heads), kWarp, 0, args, first);
  }
  return status;
}

}  // namespace nybble::cuda
