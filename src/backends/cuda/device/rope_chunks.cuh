#pragma once

// Head norms and RoPE for the usual heads. A lane takes eight channels, the same of every head, and gets those that
// they turn with from another lane. rope.cu and the attention of single tokens share it, and so give the same bits.

#include "backends/cuda/device/chunk.cuh"
#include "backends/cuda/device/kv_cache.cuh"

namespace nybble::cuda {

// For the row that is the block's x, whose place in the cache is `position`.
NYBBLE_DEVICE float2 turn_of(const AttentionArgs& args, int position, int pair) {
  float2 turn = {};
  if (args.step.rope_positions != nullptr && pair < args.rotated_pairs)
    position = args.step.rope_positions[3 * blockIdx.x + (args.axes != nullptr ? args.axes[pair] : 0)];
  if (pair < args.rotated_pairs) sincosf(__fmul_rn(position, __ldg(args.frequencies + pair)), &turn.y, &turn.x);
  return turn;
}

class ChunkRope {
 public:
  // The whole block calls this, for one row, and may do so while the last kernel runs.
  NYBBLE_DEVICE ChunkRope(const AttentionArgs& args, int position, int channels)
      : first(threadIdx.x % (channels / kChunk) * kChunk),
        channels_(channels),
        query_gains_(gains_of(args.query_norm)),
        key_gains_(gains_of(args.key_norm)),
        is_turned_(first < 2 * args.rotated_pairs) {
    __shared__ float2 turns_of_row[kWidestHead / 2];
#pragma unroll 1
    for (int pair = threadIdx.x; pair < channels / 2; pair += blockDim.x)
      turns_of_row[pair] = turn_of(args, position, pair);
    __syncthreads();
    const bool is_second = first >= args.rotated_pairs;
    partner_ = threadIdx.x + (is_second ? -args.rotated_pairs : args.rotated_pairs) / kChunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      turns_[i] = turns_of_row[!is_turned_ ? 0 : first + i - (is_second ? args.rotated_pairs : 0)];
      if (!is_second) turns_[i].y = -turns_[i].y;
    }
  }

  // Whole warps call this, since they shuffle. A value stays as it is.
  NYBBLE_DEVICE Chunk operator()(const AttentionArgs& args, const uint4& bits, bool is_query, bool is_value) const {
    Chunk chunk = widened(bits);
    if (args.query_norm.weight != nullptr) {
      const float mean = reduce_lanes(add_squares(chunk, 0), channels_ / kChunk, Add()) / channels_;
      const float inverse_norm = rsqrtf(mean + (is_query ? args.query_norm.epsilon : args.key_norm.epsilon));
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const float gain = __fmul_rn(inverse_norm, is_query ? query_gains_.values[j] : key_gains_.values[j]);
        if (!is_value) chunk.values[j] = __fmul_rn(chunk.values[j], gain);
      }
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float other = __shfl_sync(kAllLanes, chunk.values[j], partner_);
      const float turned = fmaf(chunk.values[j], turns_[j].x, __fmul_rn(other, turns_[j].y));
      if (is_turned_ && !is_value) chunk.values[j] = __fmul_rn(turned, args.rope_factor);
    }
    return chunk;
  }

  int first;  // of the lane's channels

 private:
  NYBBLE_DEVICE Chunk gains_of(const HeadNorm& norm) const {
    return norm.weight != nullptr ? load_floats(norm.weight + first) : Chunk{};
  }

  int channels_;
  Chunk query_gains_;
  Chunk key_gains_;
  bool is_turned_;
  int partner_;
  float2 turns_[kChunk];
};

}  // namespace nybble::cuda
