#pragma once

// The steps that prepare a GEMM's input. A thread takes eight consecutive inputs, so a rounding group or a Hadamard
// block is a run of lanes. prologue.cu and the GEMV share them.

#include <cuda_fp16.h>

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/gemv.h"

namespace nybble::cuda {

static_assert(kWidestSylvester == kChunk * kWarp);

// Loops over these go by index. nvcc 13.0 may leave a range-for rolled, which moves the array to local memory.
struct Chunk {
  float values[kChunk];
};

// The arguments, with what the norm and the usual rounding would otherwise work out in every thread.
struct Prologue : PrologueArgs {
  explicit Prologue(const PrologueArgs& args)
      : PrologueArgs(args),
        element(minifloat(rounding.element)),
        carry(exponent_carry(element, rounding.rule)),
        inverse_inputs(1.0F / input.columns),
        rounds_to_mx(rounds && is_mx(rounding)),
        rounds_to_bytes(rounds && is_plain_byte(rounding)),
        scales_tokens(rounds_to_bytes && rounding.rule == ScaleRule::kAbsMax && rounding.group == 0) {}

  Minifloat element;
  uint32_t carry;
  float inverse_inputs;
  bool rounds_to_mx;
  bool rounds_to_bytes;
  bool scales_tokens;
};

NYBBLE_DEVICE Chunk load_floats(const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0];
  const float4 high = reinterpret_cast<const float4*>(from)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

NYBBLE_DEVICE Chunk load_whole_chunk(const Matrix& matrix, int row, int first) {
  if (matrix.type == Element::kF32) return load_floats(matrix.row<float>(row) + first);
  const uint4 vector = *reinterpret_cast<const uint4*>(matrix.row<uint16_t>(row) + first);
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk.values[i] = bits_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
  return chunk;
}

NYBBLE_DEVICE uint4 narrowed(const Chunk& chunk) {
  const float* v = chunk.values;
  return {make_pair(v[0], v[1]), make_pair(v[2], v[3]), make_pair(v[4], v[5]), make_pair(v[6], v[7])};
}

NYBBLE_DEVICE float add_squares(const Chunk& chunk, float sum) {
#pragma unroll
  for (int j = 0; j < kChunk; ++j) sum = fmaf(chunk.values[j], chunk.values[j], sum);
  return sum;
}

NYBBLE_DEVICE float inverse_root_mean(const Prologue& args, float squares) {
  return rsqrtf(fmaf(squares, args.inverse_inputs, args.epsilon));
}

// The fast transform: first within a thread, then between lanes.
NYBBLE_DEVICE void multiply_by_sylvester(const Prologue& args, Chunk& chunk) {
  float* v = chunk.values;
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
    if (distance >= args.sylvester) break;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if ((i & distance) != 0) continue;
      const float sum = __fadd_rn(v[i], v[i + distance]);
      v[i + distance] = __fsub_rn(v[i], v[i + distance]);
      v[i] = sum;
    }
  }
#pragma unroll 1
  for (int distance = 1; distance * kChunk < args.sylvester; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) v[i] = fmaf(v[i], sign, __shfl_xor_sync(kAllLanes, v[i], distance));
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) v[i] = __fmul_rn(v[i], args.constants.rotation_factor);
}

// Of the largest magnitude, or of a NaN.
NYBBLE_DEVICE uint32_t largest_bits(const Chunk& chunk) {
  uint32_t largest = 0;
#pragma unroll
  for (int j = 0; j < kChunk; ++j) largest = max(largest, float_bits(chunk.values[j]) & 0x7FFFFFFF);
  return largest;
}

// With no division and no choice of rule, since this is a link in the chain of every decode step.
NYBBLE_DEVICE void round_to_mx(const Prologue& args, Chunk& chunk) {
  const uint32_t largest = reduce_lanes(largest_bits(chunk), kMxBlock / kChunk, Larger());
  const uint8_t byte = mx_scale_byte(bits_float(largest), args.element, args.carry);
  const float step = decode_e8m0(byte);
  const float inverse = decode_e8m0(254 - byte);
#pragma unroll
  for (int j = 0; j < kChunk; ++j) chunk.values[j] = args.element.round(chunk.values[j] * inverse) * step;
}

// ActivationRounding::scale() for plain bytes, without the code of the other rules.
NYBBLE_DEVICE float byte_step(const Prologue& args, uint32_t largest) {
  const ActivationRounding& rounding = args.rounding;
  if (largest >= 0x7F800000) return NAN;
  if (rounding.rule == ScaleRule::kStatic) return rounding.stored_scale;
  const float step =
      fmaxf(bits_float(largest) / (rounding.element == Element::kInt8 ? 127.5F : 448), rounding.least_scale);
  return step == 0 ? 1 : step;
}

NYBBLE_DEVICE float2 round_to_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 900
  uint32_t halves;
  asm("{\n.reg .b16 codes;\ncvt.rn.satfinite.e4m3x2.f32 codes, %1, %2;\ncvt.rn.f16x2.e4m3x2 %0, codes;\n}"
      : "=r"(halves)
      : "f"(high), "f"(low));
  return __half22float2(reinterpret_cast<const __half2&>(halves));
#else
  return {minifloat(Element::kE4M3).round(low), minifloat(Element::kE4M3).round(high)};
#endif
}

// Leaves the codes of plain bytes, and returns the step. `step` is the token's or the stored one, unless each group has
// its own. With `is_stored_in_bytes`, the store rounds to E4M3.
NYBBLE_DEVICE float round_to_bytes(const Prologue& args, float step, bool is_stored_in_bytes, Chunk& chunk) {
  const ActivationRounding& rounding = args.rounding;
  if (rounding.group > 0) step = byte_step(args, reduce_lanes(largest_bits(chunk), rounding.group / kChunk, Larger()));
  float* v = chunk.values;
  if (rounding.element == Element::kInt8 && rounding.by_reciprocal) {
    const float inverse = 1 / step;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) chunk.values[j] *= inverse;
  } else {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) chunk.values[j] /= step;
  }
  if (rounding.element == Element::kInt8) {
#pragma unroll
    for (int j = 0; j < kChunk; ++j)
      chunk.values[j] = chunk.values[j] > 127 ? 127 : (chunk.values[j] < -128 ? -128 : rintf(chunk.values[j]));
  } else if (!is_stored_in_bytes) {
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      const float2 two = round_to_e4m3(v[i], v[i + 1]);
      v[i] = two.x;
      v[i + 1] = two.y;
    }
  }
  return step;
}

// The same for bf16, which holds a group's values with their step, and others without.
NYBBLE_DEVICE void round_to_bytes_in_bf16(const Prologue& args, float step, Chunk& chunk) {
  step = round_to_bytes(args, step, false, chunk);
  if (args.rounding.group == 0 || args.rounding.rule == ScaleRule::kStatic) return;
#pragma unroll
  for (int j = 0; j < kChunk; ++j) chunk.values[j] *= step;
}

}  // namespace nybble::cuda
