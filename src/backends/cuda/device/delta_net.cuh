#pragma once

// What the kernels of a gated delta net share: where things lie, and the arithmetic of single values.
//
// A warp holds 16 columns of a head's matrix S, as 16 rows of its transpose in 16 tiles of sums. Lane 4g + t has keys
// 8j + 2t and 8j + 2t + 1 of tile j, for rows g (x, y) and g + 8 (z, w).

#include "backends/cuda/delta_net_launches.h"
#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda::delta {

inline constexpr int kPast = kDeltaTaps - 1;
inline constexpr int kWarpValues = 16;
inline constexpr int kHeadWarps = kDeltaDim / kWarpValues;
inline constexpr int kStateTiles = kDeltaDim / 8;
inline constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(kDeltaDim)

NYBBLE_DEVICE float* state_of(const DeltaNetArgs& args, int slot, int head) {
  return args.state + (static_cast<size_t>(slot) * args.value_heads + head) * kDeltaHeadFloats;
}

NYBBLE_DEVICE float* window_of(const DeltaNetArgs& args, int slot, int head) {
  return state_of(args, slot, head) + kDeltaMatrixFloats;
}

// Where channel `own` of a value head's [q | k | v] stands in a row of all heads.
NYBBLE_DEVICE int column_of(const DeltaNetArgs& args, int head, int own) {
  const int part = own / kDeltaDim;
  const int index = part == 2 ? head : head / (args.value_heads / args.key_heads);
  return (part * args.key_heads + index) * kDeltaDim + own % kDeltaDim;
}

NYBBLE_DEVICE float value_at(const Matrix& matrix, int row, int column) {
  return decode_bf16(matrix.row<uint16_t>(row)[column]);
}

struct WarpState {
  // `warp` counts within the head. Slot -1 gives zeros.
  NYBBLE_DEVICE WarpState(const DeltaNetArgs& args, int slot, int head, int warp) {
    const float4* from = place(args, max(slot, 0), head, warp);
#pragma unroll
    for (int j = 0; j < kStateTiles; ++j) tiles[j] = slot < 0 ? float4{} : from[j * kWarp];
  }

  NYBBLE_DEVICE void store(const DeltaNetArgs& args, int slot, int head, int warp) const {
    float4* to = place(args, slot, head, warp);
#pragma unroll
    for (int j = 0; j < kStateTiles; ++j) to[j * kWarp] = tiles[j];
  }

  static NYBBLE_DEVICE float4* place(const DeltaNetArgs& args, int slot, int head, int warp) {
    return reinterpret_cast<float4*>(state_of(args, slot, head)) + warp * kStateTiles * kWarp + threadIdx.x % kWarp;
  }

  float4 tiles[kStateTiles];
};

NYBBLE_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
NYBBLE_DEVICE float silu(float x) { return x * sigmoid(x); }
NYBBLE_DEVICE float norm_gate(const DeltaNetArgs& args, float x) { return (args.has_sigmoid ? 1 : x) * sigmoid(x); }

// `time` has its bias.
NYBBLE_DEVICE float log_decay(float rate, float time) { return -rate * (fmaxf(time, 0) + log1pf(expf(-fabsf(time)))); }

NYBBLE_DEVICE float convolved(const float4& taps, float oldest, float older, float old, float input) {
  return silu(fmaf(taps.w, input, fmaf(taps.z, old, fmaf(taps.y, older, taps.x * oldest))));
}

}  // namespace nybble::cuda::delta
