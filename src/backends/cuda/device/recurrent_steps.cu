// Mamba-2 and Kimi delta attention with their convolutions, one token at a time and in fp32: for decoding and drafts,
// and for all rows under batch invariance.
//
// A block takes one unit of one sequence and keeps its state in registers, which it loads while the GEMM before it
// still runs. Eight lanes share two values, each with 16 of the keys, so a token needs no barrier. A tile of tokens is
// first convolved into shared memory, a channel a thread, while the inputs of the next load. The latency of one load
// bounds a single token, the state bounds many sequences, and three or four operations for each entry bound a prompt.

#include "backends/cuda/device/recurrent.cuh"

namespace nybble::cuda::recurrent {
namespace {

constexpr int kThreads = 2 * kUnitKeys;
constexpr int kSharers = 8;                       // lanes with the same values
constexpr int kFours = kUnitKeys / kSharers / 4;  // of a lane's keys
constexpr int kLongTile = 8;

// A token, ready for the state.
struct alignas(16) Token {
  float channels[kUnitChannels];
  float gates[kUnitKeys];           // Kimi's decays, or the SiLU of Mamba's z
  float squares[kThreads / kWarp];  // of Kimi's key and query, by warp
  float step;                       // Kimi's beta, or Mamba's time step
  float decay;                      // Mamba's
};

NYBBLE_DEVICE float dot(const float4& a, const float4& b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

class State {
 public:
  NYBBLE_DEVICE State(const RecurrentArgs& args, int slot) {
    each([&](float4& four, int value, int j) { four = slot < 0 ? float4{} : own(row(args, slot, value), j); });
  }
  NYBBLE_DEVICE void store(const RecurrentArgs& args, int slot) {
    each([&](float4& four, int value, int j) { own(row(args, slot, value), j) = four; });
  }

  NYBBLE_DEVICE void decay(float factor) {
    each([&](float4& four, int, int) { four = {four.x * factor, four.y * factor, four.z * factor, four.w * factor}; });
  }
  NYBBLE_DEVICE void decay(float* factors) {
    each([&](float4& four, int, int j) {
      const float4 by = own(factors, j);
      four = {__fmul_rn(four.x, by.x), __fmul_rn(four.y, by.y), __fmul_rn(four.z, by.z), __fmul_rn(four.w, by.w)};
    });
  }
  NYBBLE_DEVICE void add(float* key, float2 values) {
    each([&](float4& four, int value, int j) {
      const float4 k = own(key, j);
      const float v = value == 0 ? values.x : values.y;
      four = {fmaf(k.x, v, four.x), fmaf(k.y, v, four.y), fmaf(k.z, v, four.z), fmaf(k.w, v, four.w)};
    });
  }
  NYBBLE_DEVICE float2 times(float* vector) {
    float sums[2][2] = {};
    each([&](float4& four, int value, int j) { sums[value][j % 2] = dot(four, own(vector, j), sums[value][j % 2]); });
    return {reduce_lanes(sums[0][0] + sums[0][1], kSharers, Add()),
            reduce_lanes(sums[1][0] + sums[1][1], kSharers, Add())};
  }

  static NYBBLE_DEVICE int first_value() { return threadIdx.x / kSharers * 2; }

 private:
  static NYBBLE_DEVICE float* row(const RecurrentArgs& args, int slot, int value) {
    return state_of(args, slot) + (first_value() + value) * kUnitKeys;
  }
  static NYBBLE_DEVICE float4& own(float* of_keys, int j) {
    return reinterpret_cast<float4*>(of_keys)[j * kSharers + threadIdx.x % kSharers];
  }
  NYBBLE_DEVICE void each(const auto& action) {
#pragma unroll
    for (int i = 0; i < 2 * kFours; ++i) action(fours_[i], i % 2, i / 2);
  }

  float4 fours_[2 * kFours];
};

NYBBLE_DEVICE float2 pair_of(const float* of_values) {
  return *reinterpret_cast<const float2*>(of_values + State::first_value());
}

// Each thread has a channel of the key or the query. The first 64 have one of the values too, and a rule gives the
// others a second input: the upper half of the block has its gates, and the rest what belongs to the head.
class Mamba {
 public:
  static constexpr int kGates = kUnitValues;

  NYBBLE_DEVICE explicit Mamba(const RecurrentArgs& args) : args_(args), head_(args) {}

  NYBBLE_DEVICE int head() const { return head_.index; }
  NYBBLE_DEVICE int first_gate() const { return blockIdx.y * kUnitValues; }

  NYBBLE_DEVICE void note_channel(Token& /*token*/, float /*value*/) const {}
  NYBBLE_DEVICE float gate_of(float input) const { return silu(input); }
  NYBBLE_DEVICE void note_head(Token& token, float input) const {
    const float time = token.step = head_.time_step(args_, input);
    token.decay = expf(-head_.rate * time);
  }

  NYBBLE_DEVICE void advance(State& state, Token& token, int row) const {
    const float2 x = pair_of(token.channels + kFirstValue);
    const float2 gates = pair_of(token.gates);
    state.decay(token.decay);
    state.add(token.channels, {token.step * x.x, token.step * x.y});
    const float2 sums = state.times(token.channels + kUnitKeys);
    if (threadIdx.x % kSharers != 0) return;
    *reinterpret_cast<float2*>(args_.output.row<float>(row) + blockIdx.y * kUnitValues + State::first_value()) = {
        fmaf(head_.skip, x.x, sums.x) * gates.x, fmaf(head_.skip, x.y, sums.y) * gates.y};
  }

 private:
  const RecurrentArgs& args_;
  MambaHead head_;
};

class Kimi {
 public:
  static constexpr int kGates = kUnitKeys;

  NYBBLE_DEVICE explicit Kimi(const RecurrentArgs& args)
      : args_(args),
        rate_(args.constants[head()]),
        bias_(args.constants[args.of_heads.columns + first_gate() + threadIdx.x % kUnitKeys]) {}

  NYBBLE_DEVICE int head() const { return blockIdx.y / (kUnitKeys / kUnitValues); }
  NYBBLE_DEVICE int first_gate() const { return head() * kUnitKeys; }

  NYBBLE_DEVICE void note_channel(Token& token, float value) const {
    const float squares = reduce_lanes(__fmul_rn(value, value), kWarp, Add());
    if (threadIdx.x % kWarp == 0) token.squares[threadIdx.x / kWarp] = squares;
  }
  NYBBLE_DEVICE float gate_of(float input) const { return __expf(args_.least * sigmoid(rate_ * (input + bias_))); }
  NYBBLE_DEVICE void note_head(Token& token, float input) const { token.step = sigmoid(input); }

  NYBBLE_DEVICE void advance(State& state, Token& token, int row) const {
    const auto inverse_length = [&](int half) {
      const float4 four = reinterpret_cast<const float4*>(token.squares)[half];
      return rsqrtf((four.x + four.y) + (four.z + four.w) + args_.epsilon);
    };
    const float key_factor = inverse_length(0);
    const float query_factor = kQueryScale * inverse_length(1);
    const float2 v = pair_of(token.channels + kFirstValue);
    state.decay(token.gates);
    const float2 known = state.times(token.channels);
    const float strength = token.step * key_factor;
    state.add(token.channels, {strength * fmaf(-key_factor, known.x, v.x), strength * fmaf(-key_factor, known.y, v.y)});
    const float2 sums = state.times(token.channels + kUnitKeys);
    if (threadIdx.x % kSharers != 0) return;
    *reinterpret_cast<uint32_t*>(args_.output.row<uint16_t>(row) + blockIdx.y * kUnitValues + State::first_value()) =
        make_pair(sums.x * query_factor, sums.y * query_factor);
  }

 private:
  const RecurrentArgs& args_;
  float rate_;
  float bias_;
};

// What a thread reads of a tile. Past the end it reads the last row again.
template <int kTile>
struct TileInputs {
  NYBBLE_DEVICE void read(const RecurrentArgs& args, const uint16_t* channel, const uint16_t* other, int other_stride,
                          int first, int end) {
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      const size_t row = min(first + i, end - 1);
      channels[i] = channel[row * args.input.stride];
      others[i] = other[row * other_stride];
    }
    stored_slots = args.step.stored_slots[min(first + static_cast<int>(threadIdx.x) % kTile, end - 1)];
  }

  uint16_t channels[kTile];
  uint16_t others[kTile];
  int stored_slots;  // lane i has that of token i
};

template <typename Rule, int kTile>
__global__ void __launch_bounds__(kThreads, 2) steps(const __grid_constant__ RecurrentArgs args) {
  __shared__ Token tiles[2][kTile];
  let_next_kernel_start();
  const SequenceSpan span = args.step.spans[blockIdx.x];
  if (span.rows > args.step.max_stepped_rows) return wait_for_last_kernel();

  const int loaded = args.step.loaded_slots[blockIdx.x];
  const bool has_value = threadIdx.x < kUnitValues;
  const int gate = threadIdx.x - kUnitKeys;
  const bool has_gate = gate >= 0 && gate < Rule::kGates;
  const int own_value = kFirstValue + threadIdx.x % kUnitValues;
  State state(args, loaded);
  Channel channel(args, loaded, threadIdx.x);
  Channel value(args, has_value ? loaded : -1, own_value);
  const Rule rule(args);
  const uint16_t* own_input = args.input.row<uint16_t>(0) + column_of(args, threadIdx.x);
  const Matrix& second = has_value ? args.input : (has_gate ? args.gates : args.of_heads);
  const int other_stride = second.stride;
  const uint16_t* other_input =
      second.row<uint16_t>(0) +
      (has_value ? column_of(args, own_value) : (has_gate ? rule.first_gate() + gate : rule.head()));
  wait_for_last_kernel();

  const int end = span.first_row + span.rows;
  TileInputs<kTile> inputs;
  inputs.read(args, own_input, other_input, other_stride, span.first_row, end);
#pragma unroll 1
  for (int first = span.first_row, turn = 0; first < end; first += kTile, turn ^= 1) {
    const int stored_slots = inputs.stored_slots;
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      Token& token = tiles[turn][i];
      const float other = decode_bf16(inputs.others[i]);
      rule.note_channel(token, token.channels[threadIdx.x] = silu(channel.advance(decode_bf16(inputs.channels[i]))));
      if (has_value) token.channels[own_value] = silu(value.advance(other));
      if (has_gate) token.gates[gate] = rule.gate_of(other);
      if (threadIdx.x == kUnitValues) rule.note_head(token, other);
      if (const int slot = __shfl_sync(kAllLanes, stored_slots, i); slot >= 0 && first + i < end) {
        channel.store(args, slot);
        if (has_value) value.store(args, slot);
      }
    }
    if (first + kTile < end) inputs.read(args, own_input, other_input, other_stride, first + kTile, end);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < min(kTile, end - first); ++i) {
      const int slot = __shfl_sync(kAllLanes, stored_slots, i);
      rule.advance(state, tiles[turn][i], first + i);
      if (slot >= 0) state.store(args, slot);
    }
  }
}

template <typename Rule>
cudaError_t launch_steps(const Queue& queue, const RecurrentArgs& args, int rows) {
  return launch(queue, rows == args.step.sequences ? steps<Rule, 1> : steps<Rule, kLongTile>,
                dim3(args.step.sequences, args.units), kThreads, 0, args);
}

}  // namespace
}  // namespace nybble::cuda::recurrent

namespace nybble::cuda {

cudaError_t launch_mamba_steps(const Queue& queue, const RecurrentArgs& args, int rows) {
  return recurrent::launch_steps<recurrent::Mamba>(queue, args, rows);
}

cudaError_t launch_kimi_steps(const Queue& queue, const RecurrentArgs& args, int rows) {
  return recurrent::launch_steps<recurrent::Kimi>(queue, args, rows);
}

}  // namespace nybble::cuda
