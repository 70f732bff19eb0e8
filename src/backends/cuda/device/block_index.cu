// The index of block-sparse attention: one kernel scores the blocks of each row, and one keeps the best.

#include <algorithm>

#include "backends/cuda/device/kv_cache.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 4;

NYBBLE_DEVICE uint32_t* keys_of(const AttentionArgs& args, int row_in_slab, int kv_head) {
  return args.index.block_keys +
         (static_cast<size_t>(row_in_slab) * args.shape.kv_heads + kv_head) * args.index.most_blocks;
}

// A warp takes a block, 16 keys at a time, against eight index queries. A lane loads eight consecutive channels of both
// sides, which only reorders the terms of each sum.
__global__ void __launch_bounds__(kWarps* kWarp) score_blocks(const AttentionArgs args, int first_row) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const BlockIndex& index = args.shape.index;
  const int lane = threadIdx.x % kWarp;
  const int row = first_row + blockIdx.x;
  const SequenceSpan span = span_of(args, row);
  const int position = position_of(span, row);
  const int blocks = position / index.block + 1;
  if (blocks <= index.kept_blocks) return;
  const int first_head = 8 * blockIdx.z;
  const auto* query =
      reinterpret_cast<const uint4*>(index_query_at(args, row, min(first_head + lane / 4, args.shape.kv_heads - 1)));
  for (int block = blockIdx.y * kWarps + threadIdx.x / kWarp; block < blocks; block += gridDim.y * kWarps) {
    const int last = min(position, (block + 1) * index.block - 1);
    uint2 best = {};
    for (int first = block * index.block; first <= last; first += 16) {
      // Keys past the last repeat it.
      const auto* upper = reinterpret_cast<const uint4*>(index_key_at(args, span, min(first + lane / 4, last)));
      const auto* lower = reinterpret_cast<const uint4*>(index_key_at(args, span, min(first + lane / 4 + 8, last)));
      float4 scores = {};
#pragma unroll 4
      for (int chunk = lane % 4; chunk < args.index.channels / 8; chunk += 4) {
        const uint4 a = upper[chunk];
        const uint4 b = lower[chunk];
        const uint4 q = query[chunk];
        multiply_add(scores, {a.x, b.x, a.y, b.y}, q.x, q.y);
        multiply_add(scores, {a.z, b.z, a.w, b.w}, q.z, q.w);
      }
      best.x = max(best.x, max(index.key_of(scores.x, block, position), index.key_of(scores.z, block, position)));
      best.y = max(best.y, max(index.key_of(scores.y, block, position), index.key_of(scores.w, block, position)));
    }
    for (int distance = 4; distance < kWarp; distance *= 2) {
      best = {max(best.x, __shfl_xor_sync(kAllLanes, best.x, distance)),
              max(best.y, __shfl_xor_sync(kAllLanes, best.y, distance))};
    }
    const int head = first_head + 2 * lane;
    if (lane < 4 && head < args.shape.kv_heads) keys_of(args, blockIdx.x, head)[block] = best.x;
    if (lane < 4 && head + 1 < args.shape.kv_heads) keys_of(args, blockIdx.x, head + 1)[block] = best.y;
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
  for (int place = 0; place < min(blocks, index.kept_blocks); ++place) {
    const int block =
        blocks <= index.kept_blocks ? place : take_best(keys_of(args, blockIdx.x, blockIdx.y), blocks, threadIdx.x);
    if (threadIdx.x == 0) kept[place] = block;
  }
}

}  // namespace

cudaError_t launch_block_index(const Queue& queue, const AttentionArgs& args) {
  cudaError_t status = cudaSuccess;
  for (int first = 0; first < args.step.rows && status == cudaSuccess; first += kIndexSlabRows) {
    const int rows = std::min(kIndexSlabRows, args.step.rows - first);
    const int splits = std::min(ceil_div(8 * queue.multiprocessors, rows), ceil_div(args.index.most_blocks, kWarps));
    status = launch(queue, score_blocks, dim3(rows, splits, ceil_div(args.shape.kv_heads, 8)), kWarps * kWarp, 0, args,
                    first);
    if (status == cudaSuccess)
      status = launch(queue, keep_blocks, dim3(rows, args.shape.kv_heads), kWarp, 0, args, first);
  }
  return status;
}

}  // namespace nybble::cuda
