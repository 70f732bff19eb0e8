// The GPU's emulation: plain kernels that accept any format and shape, and are never tuned.

#include "backends/cuda/device/bf16_strip.cuh"
#include "backends/cuda/device/kv_cache.cuh"
#include "backends/cuda/device_step.h"
#include "backends/cuda/launches.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 512;

NYBBLE_DEVICE float weight_at(const PlainWeights& weights, size_t row, int input) {
  return weights.layout.weight(weights.rows + row * weights.layout.row_bytes(), input);
}

// A block writes one row of a strip, padding included.
__global__ void dequantize(const PlainWeights weights, Range range, const WeightLayout layout, uint8_t* strips) {
  wait_for_last_kernel();
  const int row = range.begin + blockIdx.x;
  const int source = weights.gated ? row % 2 * (weights.outputs / 2) + row / 2 : row;
  uint8_t* strip = strips + static_cast<size_t>(blockIdx.x / kStripRows) * layout.strip_bytes;
  for (int input = threadIdx.x; input < layout.tiles * kTileInputs; input += kThreads) {
    const float weight = row < range.end && input < weights.inputs ? weight_at(weights, source, input) : 0;
    reinterpret_cast<uint16_t*>(strip)[bf16_strip_index(row % kStripRows, input)] = to_bf16(weight);
  }
  if (threadIdx.x == 0)
    reinterpret_cast<RowTerms*>(strip + layout.terms_at)[row % kStripRows] = {
        row < range.end ? weights.outer_scales[source] : 1, row < range.end ? weights.bias[source] : 0};
}

__global__ void look_up(const DeviceStep step, const PlainWeights weights, int first_token, const Matrix output) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const int token = resolve_token(step.tokens[blockIdx.x], step.sampled) - first_token;
  const bool stored = token >= 0 && token < weights.outputs;
  const int input = blockIdx.y * kThreads + threadIdx.x;
  if (input < weights.inputs) output.row<float>(blockIdx.x)[input] = stored ? weight_at(weights, token, input) : 0;
}

// A warp for each output of a pair.
__global__ void multiply_pair(const PlainWeights weights, const GemmArgs args) {
  wait_for_last_kernel();
  const int pair = blockIdx.x;
  const int expert = args.routes.choices[pair];
  const size_t member = args.member_of_expert == nullptr ? expert : args.member_of_expert[expert];
  if (args.member_of_expert != nullptr && args.member_of_expert[expert] < 0) return;
  const int input_row = pair / args.pairs_an_input;
  const auto product = [&](int output) {
    const size_t row = member * weights.outputs + output;
    float sum = 0;
    for (int input = threadIdx.x; input < weights.inputs; input += kWarp) {
      sum += round_to_bf16(weight_at(weights, row, input)) * decode_bf16(args.input.row<uint16_t>(input_row)[input]);
    }
    const float token_scale = args.token_scales == nullptr ? 1 : args.token_scales[input_row];
    return reduce_lanes(sum, kWarp, Add()) * (weights.outer_scales[row] * token_scale) + weights.bias[row];
  };
  for (int column = blockIdx.y; column < args.output.columns; column += gridDim.y) {
    const float value =
        weights.gated ? gated(args.gating, product(column), product(args.output.columns + column)) : product(column);
    if (threadIdx.x == 0 && args.output.type == Element::kF32) args.output.row<float>(pair)[column] = value;
    if (threadIdx.x == 0 && args.output.type != Element::kF32) args.output.row<uint16_t>(pair)[column] = to_bf16(value);
  }
}

NYBBLE_DEVICE bool is_kept(const AttentionArgs& args, int row, int kv_head, int position, int key) {
  const BlockIndex& index = args.shape.index;
  bool kept = index.dim == 0;
  for (int place = 0; !kept && place < min(position / index.block + 1, index.kept_blocks); ++place) {
    kept = kept_blocks_at(args, row, kv_head)[place] == key / index.block;
  }
  return kept;
}

NYBBLE_DEVICE float cached(const uint16_t* head, int channel) { return decode_bf16(head[channel]); }
NYBBLE_DEVICE float cached(const uint8_t* head, int channel) {
  return decode(Element::kE4M3, head[fp8_place(channel)]);
}

// One warp for a head of a row, one key at a time.
template <typename Stored>
__global__ void attend(const AttentionArgs args) {
  extern __shared__ float sums[];
  wait_for_last_kernel();
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const SequenceSpan span = span_of(args, row);
  const int position = position_of(span, row);
  const uint16_t* query = query_at(args, row, head);
  for (int i = threadIdx.x; i < args.channels; i += kWarp) sums[i] = 0;
  float highest = args.sinks == nullptr ? -INFINITY : args.sinks[head];
  float total = args.sinks == nullptr ? 0 : 1;
  for (int at = args.shape.first_visible(position); at < args.shape.end_of_visible(position, span.open_keys); ++at) {
    const int kv_head = head / (args.shape.heads / args.shape.kv_heads);
    if (!is_kept(args, row, kv_head, position, at)) continue;
    const Stored* key = page_at<Stored>(args, span, at / kPageTokens, kv_head) + at % kPageTokens * args.channels;
    const Stored* value = args.shape.latent ? key : key + kPageTokens * args.channels;
    float score = 0;
    for (int i = threadIdx.x; i < args.channels; i += kWarp) score += decode_bf16(query[i]) * cached(key, i);
    score = reduce_lanes(score, kWarp, Add()) * args.score_scale;
    const float shrink = expf(highest - fmaxf(highest, score));
    highest = fmaxf(highest, score);
    const float weight = expf(score - highest);
    total = total * shrink + weight;
    for (int i = threadIdx.x; i < args.channels; i += kWarp) sums[i] = sums[i] * shrink + weight * cached(value, i);
  }
  for (int i = threadIdx.x; i < args.shape.head_dim; i += kWarp)
    args.output.row<uint16_t>(row)[head * args.shape.head_dim + i] = to_bf16(sums[i] / total * args.kv_scales.value);
}

}  // namespace

cudaError_t launch_dequantize(const Queue& queue, const PlainWeights& weights, Range range, const WeightLayout& layout,
                              uint8_t* strips) {
  return launch(queue, dequantize, round_up(range.size(), kStripRows), kThreads, 0, weights, range, layout, strips);
}

cudaError_t launch_plain_experts(const Queue& queue, const PlainWeights& weights, const GemmArgs& args) {
  return launch(queue, multiply_pair, dim3(args.rows, std::min(args.output.columns, 1024)), kWarp, 0, weights, args);
}

cudaError_t launch_plain_look_up(const Queue& queue, const DeviceStep& step, const PlainWeights& weights,
                                 int first_token, const Matrix& output) {
  return launch(queue, look_up, dim3(step.rows, ceil_div(weights.inputs, kThreads)), kThreads, 0, step, weights,
                first_token, output);
}

cudaError_t launch_plain_attention(const Queue& queue, const AttentionArgs& args) {
  return launch(queue, args.shape.fp8 ? attend<uint8_t> : attend<uint16_t>, dim3(args.step.rows, args.shape.heads),
                kWarp, sizeof(float) * args.channels, args);
}

}  // namespace nybble::cuda
