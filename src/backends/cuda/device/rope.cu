// Head norms, RoPE and the write to the cache. A warp takes one head of one row, and a lane a pair of channels that
// turn together. Queries go to their own buffer, padded like the cache.

#include "backends/cuda/device/kv_cache.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(kWarps* kWarp) rope_and_store(const AttentionArgs args) {
  let_next_kernel_start();
  const AttentionProblem& shape = args.shape;
  const int row = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  const int head = blockIdx.y * kWarps + threadIdx.x / kWarp;
  if (head >= shape.heads + 2 * shape.kv_heads) return;
  const bool is_query = head < shape.heads;
  const bool is_value = head >= shape.heads + shape.kv_heads;
  const SequenceSpan span = args.step.sequences[args.step.sequence_of_row[row]];
  const int position = span.first_position + row - span.first_row;
  uint16_t* to = is_query ? query_at(args, row, head)
                          : page_at(args, span, position / kPageTokens, (head - shape.heads) % shape.kv_heads) +
                                ((is_value ? kPageTokens : 0) + position % kPageTokens) * args.channels;
  const float* norm = is_value ? nullptr : (is_query ? args.query_norm : args.key_norm);
  const int pairs = is_value ? 0 : args.rotated_pairs;
  const auto turn_of = [&](int pair) {
    float2 turn = {};
    if (pair < pairs) sincosf(__fmul_rn(position, __ldg(args.frequencies + pair)), &turn.y, &turn.x);
    return turn;
  };
  // Enough for heads of 128 channels is worked out while the last kernel runs.
  const float2 early_turns[2] = {turn_of(lane), turn_of(lane + kWarp)};

  wait_for_last_kernel();
  const uint16_t* from = args.qkv.row<uint16_t>(row) + head * shape.head_dim;
  float inverse_norm = 1;
  if (norm != nullptr) {
    float squares = 0;
    for (int i = lane; i < shape.head_dim; i += kWarp) squares += decode_bf16(from[i]) * decode_bf16(from[i]);
    inverse_norm = rsqrtf(reduce_lanes(squares, kWarp, Add()) / shape.head_dim +
                          (is_query ? args.query_epsilon : args.key_epsilon));
  }
  const auto channel = [&](int i) {
    return decode_bf16(from[i]) * (norm != nullptr ? inverse_norm * __ldg(norm + i) : 1);
  };
  for (int i = lane; i < pairs; i += kWarp) {
    const float2 turn = i < kWarp ? early_turns[0] : (i < 2 * kWarp ? early_turns[1] : turn_of(i));
    const float first = channel(i);
    const float second = channel(i + pairs);
    to[i] = to_bf16((first * turn.x - second * turn.y) * args.rope_factor);
    to[i + pairs] = to_bf16((second * turn.x + first * turn.y) * args.rope_factor);
  }
  for (int i = 2 * pairs + lane; i < args.channels; i += kWarp) to[i] = i < shape.head_dim ? to_bf16(channel(i)) : 0;
}

}  // namespace

cudaError_t launch_rope_and_store(const Queue& queue, const AttentionArgs& args) {
  const dim3 grid(args.step.rows, ceil_div(args.shape.heads + 2 * args.shape.kv_heads, kWarps));
  return launch(queue, rope_and_store, grid, kWarps * kWarp, 0, args);
}

}  // namespace nybble::cuda
