// A gated delta net from its convolution to its norm, one token at a time and in fp32: for decoding and drafts, and
// for all rows under batch invariance.
//
// A block takes one value head of one sequence, and keeps its state in registers. It loads that while the GEMM before
// it still runs, since only earlier steps wrote it. With few sequences, two barriers and the latency of one load bound
// a token; with many, reading and writing the state does.

#include "backends/cuda/device/delta_net.cuh"

namespace nybble::cuda::delta {
namespace {

constexpr int kStepThreads = kHeadWarps * kWarp;
constexpr int kPartWarps = kDeltaDim / kWarp;

// One channel of the convolution.
class Channel {
 public:
  NYBBLE_DEVICE Channel(const DeltaNetArgs& args, int slot, int head, int own)
      : column(column_of(args, head, own)), taps_(args.taps[column]) {
#pragma unroll
    for (int i = 0; i < kPast; ++i) window_[i] = slot < 0 ? 0 : window_of(args, slot, head)[i * kDeltaChannels + own];
  }

  NYBBLE_DEVICE float advance(float input) {
    const float output = convolved(taps_, window_[0], window_[1], window_[2], input);
    window_[0] = window_[1];
    window_[1] = window_[2];
    window_[2] = input;
    return output;
  }

  NYBBLE_DEVICE void store(float* own_place) const {
#pragma unroll
    for (int i = 0; i < kPast; ++i) own_place[i * kDeltaChannels] = window_[i];
  }

  int column;

 private:
  float4 taps_;
  float window_[kPast];
};

// What a thread reads of a row.
struct RowInputs {
  float query_or_key;
  float value;
  float b;
  float a;
  float norm_gate;
  int stored_slot;
};

NYBBLE_DEVICE float sum_of(const float4& four) { return (four.x + four.y) + (four.z + four.w); }

// The products of rows g and g + 8 with a vector of all keys.
NYBBLE_DEVICE float2 multiply(const WarpState& state, const float* vector) {
  float4 sums = {};
#pragma unroll
  for (int j = 0; j < kStateTiles; ++j) {
    const float2 two = reinterpret_cast<const float2*>(vector)[4 * j + threadIdx.x % 4];
    const float4& tile = state.tiles[j];
    sums = {fmaf(tile.x, two.x, sums.x), fmaf(tile.y, two.y, sums.y), fmaf(tile.z, two.x, sums.z),
            fmaf(tile.w, two.y, sums.w)};
  }
  return {reduce_lanes(sums.x + sums.y, 4, Add()), reduce_lanes(sums.z + sums.w, 4, Add())};
}

NYBBLE_DEVICE void update(WarpState& state, float decay, const float* key, float2 change) {
#pragma unroll
  for (int j = 0; j < kStateTiles; ++j) {
    const float2 two = reinterpret_cast<const float2*>(key)[4 * j + threadIdx.x % 4];
    float4& tile = state.tiles[j];
    tile = {fmaf(two.x, change.x, decay * tile.x), fmaf(two.y, change.x, decay * tile.y),
            fmaf(two.x, change.y, decay * tile.z), fmaf(two.y, change.y, decay * tile.w)};
  }
}

__global__ void __launch_bounds__(kStepThreads, 2) delta_steps(const __grid_constant__ DeltaNetArgs args) {
  __shared__ __align__(16) float mixed[kDeltaChannels];
  __shared__ float4 input_squares[2];  // of q and of k, by warp
  __shared__ float4 output_squares[2];
  let_next_kernel_start();
  const int head = blockIdx.y;
  const SequenceSpan span = args.step.spans[blockIdx.x];
  if (span.rows > args.step.max_stepped_rows) return wait_for_last_kernel();

  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int first_value = warp * kWarpValues + lane / 4;
  // Two lanes of each four write an output. Both halves of the block convolve v, and the first hands it on.
  const int own_value = first_value + lane % 2 * 8;
  const int value_channel = 2 * kDeltaDim + threadIdx.x % kDeltaDim;
  const int loaded = args.step.loaded_slots[blockIdx.x];
  WarpState state(args, loaded, head, warp);
  Channel query_or_key(args, loaded, head, threadIdx.x);
  Channel value(args, loaded, head, value_channel);
  const float rate = args.rates[head];
  const float time_bias = args.rates[args.value_heads + head];
  const float norm_weight = args.norm_weight[own_value];
  const auto read = [&](int row) {
    return RowInputs{value_at(args.qkv, row, query_or_key.column),
                     value_at(args.qkv, row, value.column),
                     value_at(args.gates, row, head),
                     value_at(args.gates, row, args.value_heads + head),
                     value_at(args.norm_gates, row, head * kDeltaDim + own_value),
                     args.step.stored_slots[row]};
  };
  wait_for_last_kernel();

  const int end = span.first_row + span.rows;
  RowInputs next = read(span.first_row);
#pragma unroll 1
  for (int row = span.first_row; row < end; ++row) {
    const RowInputs inputs = next;
    if (row + 1 < end) next = read(row + 1);
    const float own = mixed[threadIdx.x] = query_or_key.advance(inputs.query_or_key);
    const float v = value.advance(inputs.value);
    if (warp < kPartWarps) mixed[value_channel] = v;
    const float squares = reduce_lanes(own * own, kWarp, Add());
    if (lane == 0) reinterpret_cast<float*>(input_squares)[warp] = squares;
    const float decay = expf(log_decay(rate, inputs.a + time_bias));
    const float beta = sigmoid(inputs.b);
    __syncthreads();

    const float query_factor = kQueryScale * rsqrtf(sum_of(input_squares[0]) + args.length_epsilon);
    const float key_factor = rsqrtf(sum_of(input_squares[1]) + args.length_epsilon);
    const float2 recalled = multiply(state, mixed + kDeltaDim);
    const auto change = [&](int index, float known) {
      return beta * key_factor * fmaf(-decay * key_factor, known, mixed[2 * kDeltaDim + index]);
    };
    update(state, decay, mixed + kDeltaDim, {change(first_value, recalled.x), change(first_value + 8, recalled.y)});
    if (inputs.stored_slot >= 0) {
      state.store(args, inputs.stored_slot, head, warp);
      query_or_key.store(window_of(args, inputs.stored_slot, head) + threadIdx.x);
      if (warp < kPartWarps) value.store(window_of(args, inputs.stored_slot, head) + value_channel);
    }
    const float2 outputs = multiply(state, mixed);
    const float output = query_factor * (lane % 2 == 0 ? outputs.x : outputs.y);
    // Each output is in two lanes.
    const float twice = reduce_lanes(output * output, kWarp, Add());
    if (lane == 0) reinterpret_cast<float*>(output_squares)[warp] = twice;
    __syncthreads();

    const float mean = (sum_of(output_squares[0]) + sum_of(output_squares[1])) / (2 * kDeltaDim);
    const float gated = output * rsqrtf(mean + args.norm_epsilon) * norm_weight * norm_gate(args, inputs.norm_gate);
    if (lane % 4 < 2) args.output.row<uint16_t>(row)[head * kDeltaDim + own_value] = to_bf16(gated);
  }
}

}  // namespace
}  // namespace nybble::cuda::delta

namespace nybble::cuda {

cudaError_t launch_delta_steps(const Queue& queue, const DeltaNetArgs& args) {
  return launch(queue, delta::delta_steps, dim3(args.step.sequences, args.value_heads), delta::kStepThreads, 0, args);
}

}  // namespace nybble::cuda
