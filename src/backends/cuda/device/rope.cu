// Head norms, RoPE and the write to the cache. Queries go to their own buffer, padded like the cache. Each value is
// read and written once, so memory bounds a prompt, and the launch a single token.
//
// The usual heads go through rope_chunks.cuh. For any other
// shape a warp takes heads in turn, and a lane a pair of channels that turn together.

#include "backends/cuda/device/rope_chunks.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 4;

struct Head {
  int column;  // in a row of the input
  int size;
  int channels;  // with the padding
  void* to;
  HeadNorm norm;
  bool turns = true;
  float kv_scale = 0;  // 0 for queries and index keys, which are always bf16
};

constexpr int heads_in_row(const AttentionProblem& shape) {
  return shape.heads + shape.kv_heads + (shape.latent ? 0 : shape.kv_heads) +
         (shape.index.dim > 0 ? shape.kv_heads + 1 : 0);
}

template <typename Stored>
NYBBLE_DEVICE Head head_at(const AttentionArgs& args, const SequenceSpan& span, int row, int head) {
  const AttentionProblem& shape = args.shape;
  const int position = position_of(span, row);
  if (const int own = head - shape.heads - shape.kv_heads - shape.value_heads(); own >= 0) {
    const bool key = own == shape.kv_heads;
    return {shape.index_column() + own * shape.index.dim, shape.index.dim, args.index.channels,
            key ? index_key_at(args, span, position) : index_query_at(args, row, own),
            key ? args.index.key_norm : args.index.query_norm};
  }
  if (head < shape.heads)
    return {head * shape.head_dim, shape.head_dim, args.channels, query_at(args, row, head), args.query_norm};
  const bool value = head >= shape.heads + shape.kv_heads;
  Stored* page = page_at<Stored>(args, span, position / kPageTokens, (head - shape.heads) % shape.kv_heads);
  return {head * shape.head_dim,
          shape.head_dim,
          args.channels,
          page + ((value ? kPageTokens : 0) + position % kPageTokens) * args.channels,
          value ? HeadNorm{} : args.key_norm,
          !value,
          value ? args.kv_scales.value : args.kv_scales.key};
}

template <typename Stored>
NYBBLE_DEVICE void store_head(const AttentionArgs& args, const Head& head, int row, int position,
                              const float2 (&early_turns)[2]) {
  const int lane = threadIdx.x % kWarp;
  const auto store = [&](int i, float value) {
    if (kIsFp8<Stored> && head.kv_scale != 0) {
      static_cast<uint8_t*>(head.to)[fp8_place(i)] = encode_kv(value, head.kv_scale);
    } else {
      static_cast<uint16_t*>(head.to)[i] = to_bf16(value);
    }
  };
  const float* norm = head.norm.weight;
  const int pairs = head.turns ? args.rotated_pairs : 0;
  const uint16_t* from = args.qkv.row<uint16_t>(row) + head.column;
  float inverse_norm = 1;
  if (norm != nullptr) {
    float squares = 0;
#pragma unroll 4
    for (int i = lane; i < head.size; i += kWarp) squares += decode_bf16(from[i]) * decode_bf16(from[i]);
    inverse_norm = rsqrtf(reduce_lanes(squares, kWarp, Add()) / head.size + head.norm.epsilon);
  }
  const auto channel = [&](int i) {
    return decode_bf16(from[i]) * (norm != nullptr ? inverse_norm * __ldg(norm + i) : 1);
  };
  for (int i = lane; i < pairs; i += kWarp) {
    const float2 turn = i < kWarp ? early_turns[0] : (i < 2 * kWarp ? early_turns[1] : turn_of(args, position, i));
    const float first = channel(i);
    const float second = channel(i + pairs);
    store(i, (first * turn.x - second * turn.y) * args.rope_factor);
    store(i + pairs, (second * turn.x + first * turn.y) * args.rope_factor);
  }
  // A load may not pass a store, so each batch is read before it is written.
  constexpr int kBatch = 4;
  for (int first = 2 * pairs + lane; first < head.channels; first += kBatch * kWarp) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = first + i * kWarp < head.size ? channel(first + i * kWarp) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarp < head.channels) store(first + i * kWarp, values[i]);
    }
  }
}

template <typename Stored>
__global__ void __launch_bounds__(kWarps* kWarp) rope_and_store(const AttentionArgs args, int first_head) {
  let_next_kernel_start();
  const int row = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  const SequenceSpan span = span_of(args, row);
  const int position = position_of(span, row);
  // Enough for heads of 128 channels is worked out once, while the last kernel runs.
  const float2 early_turns[2] = {turn_of(args, position, lane), turn_of(args, position, lane + kWarp)};
#pragma unroll 1
  for (int index = first_head + blockIdx.y * kWarps + threadIdx.x / kWarp; index < heads_in_row(args.shape);
       index += gridDim.y * kWarps) {
    const Head head = head_at<Stored>(args, span, row, index);
    // Each line of a norm's weights would otherwise come from memory in its turn.
    if (head.norm.weight != nullptr && 8 * lane < head.size)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(head.norm.weight + 8 * lane));
    wait_for_last_kernel();
    store_head<Stored>(args, head, row, position, early_turns);
  }
}

// A block takes heads of one row, and a thread the same channels of kHeld of them at once.
template <typename Stored, int kHeld>
__global__ void __launch_bounds__(kWarps* kWarp) rope_by_chunks(const __grid_constant__ AttentionArgs args) {
  let_next_kernel_start();
  const AttentionProblem& shape = args.shape;
  const int row = blockIdx.x;
  const SequenceSpan span = span_of(args, row);
  const int position = position_of(span, row);
  const int lanes = args.channels / kChunk;
  const int at_once = kWarps * kWarp / lanes;
  Stored* keys = page_at<Stored>(args, span, position / kPageTokens, 0) + position % kPageTokens * args.channels;
  const ChunkRope rope(args, position, args.channels);
  const int first = rope.first;

  wait_for_last_kernel();
  const int heads = heads_in_row(shape);
  const uint16_t* from = args.qkv.row<uint16_t>(row) + first;
  // Whole warps stay in the loop, since they shuffle.
#pragma unroll 1
  for (int before = blockIdx.y * kHeld * at_once; before < heads; before += gridDim.y * kHeld * at_once) {
    const auto head_of = [&](int i) { return before + i * at_once + static_cast<int>(threadIdx.x) / lanes; };
    uint4 held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held[i] = *reinterpret_cast<const uint4*>(from + min(head_of(i), heads - 1) * args.channels);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (before + i * at_once >= heads) break;
      const int head = head_of(i);
      const bool is_query = head < shape.heads;
      const bool is_value = head >= shape.heads + shape.kv_heads;
      const Chunk chunk = rope(args, held[i], is_query, is_value);
      const int kv_head = head - shape.heads - (is_value ? shape.kv_heads : 0);
      Stored* cached = keys + (2 * kv_head + (is_value ? 1 : 0)) * kPageTokens * args.channels + first;
      if (is_query) *reinterpret_cast<uint4*>(query_at(args, row, head) + first) = narrowed(chunk);
      if constexpr (!kIsFp8<Stored>) {
        if (!is_query && head < heads) *reinterpret_cast<uint4*>(cached) = narrowed(chunk);
      } else if (!__all_sync(kAllLanes, is_query)) {
        uint32_t words[2] = {};
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          words[j / 4] |= uint32_t{encode_kv(chunk.values[j], is_value ? args.kv_scales.value : args.kv_scales.key)}
                          << j % 4 * 8;
        }
        const uint2 bytes = interleaved({words[0], words[1]});
        if (!is_query && head < heads) *reinterpret_cast<uint2*>(cached) = bytes;
      }
    }
  }
}

template <int kHeld>
cudaError_t launch_by_chunks(const Queue& queue, const AttentionArgs& args) {
  const int turns = ceil_div(heads_in_row(args.shape) * args.channels, kHeld * kWarps * kWarp * kChunk);
  return launch(queue, args.shape.fp8 ? rope_by_chunks<uint8_t, kHeld> : rope_by_chunks<uint16_t, kHeld>,
                dim3(args.step.rows, kHeld == 1 ? turns : 1), kWarps * kWarp, 0, args);
}

}  // namespace

cudaError_t launch_rope_and_store(const Queue& queue, const AttentionArgs& args) {
  const bool many = args.step.rows > 4 * queue.multiprocessors;
  if (has_whole_chunks(args)) return many ? launch_by_chunks<6>(queue, args) : launch_by_chunks<1>(queue, args);
  // Many rows are worth two launches, which leave the slower kernel only the heads of the index. The two round
  // otherwise.
  AttentionArgs unindexed = args;
  unindexed.shape.index.dim = 0;
  const bool takes_both = many && !queue.batch_invariant && has_whole_chunks(unindexed);
  if (const cudaError_t status = takes_both ? launch_by_chunks<6>(queue, unindexed) : cudaSuccess;
      status != cudaSuccess)
    return status;
  const int first_head = takes_both ? heads_in_row(unindexed.shape) : 0;
  const dim3 grid(args.step.rows, std::min(ceil_div(heads_in_row(args.shape) - first_head, kWarps),
                                           ceil_div(12 * queue.multiprocessors, args.step.rows)));
  return launch(queue, args.shape.fp8 ? rope_and_store<uint8_t> : rope_and_store<uint16_t>, grid, kWarps * kWarp, 0,
                args, first_head);
}

}  // namespace nybble::cuda
