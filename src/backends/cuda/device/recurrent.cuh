#pragma once

// What the kernels for Mamba-2 and Kimi delta attention share. Block y takes a unit.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/recurrent_launches.h"

namespace nybble::cuda::recurrent {

inline constexpr int kPast = kUnitTaps - 1;
inline constexpr int kFirstValue = 2 * kUnitKeys;           // among a unit's channels
inline constexpr float kQueryScale = 0.08838834764831845F;  // Kimi's: 1 / sqrt(kUnitKeys)

NYBBLE_DEVICE float* state_of(const RecurrentArgs& args, int slot) {
  return args.state + (static_cast<size_t>(slot) * args.units + blockIdx.y) * kUnitFloats;
}

// Where one of the unit's channels stands in the convolution's input.
NYBBLE_DEVICE int column_of(const RecurrentArgs& args, int own) {
  if (own >= kFirstValue) return args.values_at + blockIdx.y * kUnitValues + own - kFirstValue;
  return (own < kUnitKeys ? args.keys_at : args.queries_at) + blockIdx.y / args.units_of_group * kUnitKeys +
         own % kUnitKeys;
}

NYBBLE_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
NYBBLE_DEVICE float silu(float x) { return x * sigmoid(x); }

// One channel of the convolution, before its SiLU. Slot -1 gives a window of zeros.
class Channel {
 public:
  NYBBLE_DEVICE Channel(const RecurrentArgs& args, int slot, int own)
      : own_(own),
        taps_(args.taps[column_of(args, own)]),
        bias_(args.conv_biases == nullptr ? 0 : args.conv_biases[column_of(args, own)]) {
#pragma unroll
    for (int i = 0; i < kPast; ++i) window_[i] = slot < 0 ? 0 : place(args, slot)[i * kUnitChannels];
  }

  NYBBLE_DEVICE float advance(float input) {
    const float sum =
        fmaf(taps_.w, input, fmaf(taps_.z, window_[2], fmaf(taps_.y, window_[1], fmaf(taps_.x, window_[0], bias_))));
    window_[0] = window_[1];
    window_[1] = window_[2];
    window_[2] = input;
    return sum;
  }

  NYBBLE_DEVICE void store(const RecurrentArgs& args, int slot) const {
#pragma unroll
    for (int i = 0; i < kPast; ++i) place(args, slot)[i * kUnitChannels] = window_[i];
  }

 private:
  NYBBLE_DEVICE float* place(const RecurrentArgs& args, int slot) const {
    return state_of(args, slot) + kUnitValues * kUnitKeys + own_;
  }

  int own_;
  float4 taps_;
  float bias_;
  float window_[kPast];
};

// The constants of the unit's head in Mamba-2.
struct MambaHead {
  NYBBLE_DEVICE explicit MambaHead(const RecurrentArgs& args)
      : index(blockIdx.y / args.units_of_head),
        rate(args.constants[3 * index]),
        time_bias(args.constants[3 * index + 1]),
        skip(args.constants[3 * index + 2]) {}

  // Both comparisons keep NaN.
  NYBBLE_DEVICE float time_step(const RecurrentArgs& args, float input) const {
    const float raw = input + time_bias;
    const float softplus = fmaxf(raw, 0) + log1pf(__expf(-fabsf(raw)));
    return softplus < args.least ? args.least : (softplus > args.most ? args.most : softplus);
  }

  int index;
  float rate;
  float time_bias;
  float skip;
};

}  // namespace nybble::cuda::recurrent
