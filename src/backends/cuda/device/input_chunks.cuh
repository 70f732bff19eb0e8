#pragma once

// The steps that prepare a GEMM's input. A thread takes eight consecutive inputs, so a rounding group or a Hadamard
// block is a run of lanes. prologue.cu and the GEMV share them.

#include <cuda_fp16.h>

#include "backends/cuda/device/chunk.cuh"
#include "backends/cuda/gemv.h"

namespace nybble::cuda {

static_assert(kWidestSylvester == kChunk * kWarp);

// The arguments, with what the norm and the usual rounding would otherwise work out in every thread.
struct Prologue : PrologueArgs {
  explicit Prologue(const PrologueArgs& args)
      : PrologueArgs(args),
        element(minifloat(rounding.element)),
        carry(exponent_carry(element, rounding.rule)),
        inverse_inputs(1.0F / input.columns),
        rounds_to_mx(rounds && is_mx(rounding)),
        rounds_to_nvfp4(rounds && is_nvfp4(rounding)),
        rounds_to_bytes(rounds && is_plain_byte(rounding)),
        scales_tokens(rounds_to_bytes && rounding.rule == ScaleRule::kAbsMax && rounding.group == 0) {}

  Minifloat element;
  uint32_t carry;
  float inverse_inputs;
  bool rounds_to_mx;
  bool rounds_to_nvfp4;
  bool rounds_to_bytes;
  bool scales_tokens;
};

// A chunk of fp32 or bf16 on its way from memory. Nothing waits for it before values(), so several travel at once.
class PendingChunk {
 public:
  PendingChunk() = default;
  // Zeros past the end of the row.
  NYBBLE_DEVICE PendingChunk(const Matrix& matrix, int row, int first) : low_{}, high_{} {
    const bool is_wide = matrix.type == Element::kF32;
    const auto* from = static_cast<const uint4*>(matrix.data) +
                       ((static_cast<size_t>(row) * matrix.stride + first) >> (is_wide ? 2 : 3));
    if (first < matrix.columns) low_ = from[0];
    if (first < matrix.columns && is_wide) high_ = from[1];
  }

  NYBBLE_DEVICE Chunk values(const Matrix& matrix) const {
    if (matrix.type != Element::kF32) return widened(low_);
    return {{bits_float(low_.x), bits_float(low_.y), bits_float(low_.z), bits_float(low_.w), bits_float(high_.x),
             bits_float(high_.y), bits_float(high_.z), bits_float(high_.w)}};
  }

 private:
  uint4 low_;
  uint4 high_;
};

NYBBLE_DEVICE void store_chunk(const Matrix& matrix, int row, int first, const Chunk& chunk) {
  if (first >= matrix.stride) return;
  const float* v = chunk.values;
  if (matrix.type == Element::kF32) {
    auto* vectors = reinterpret_cast<float4*>(matrix.row<float>(row) + first);
    vectors[0] = {v[0], v[1], v[2], v[3]};
    vectors[1] = {v[4], v[5], v[6], v[7]};
  } else {
    *reinterpret_cast<uint4*>(matrix.row<uint16_t>(row) + first) = narrowed(chunk);
  }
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
  float largest = 0;
#pragma unroll
  for (int j = 0; j < kChunk; ++j) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(chunk.values[j])));
  return float_bits(largest);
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
  if (rounding.rule == ScaleRule::kRceil)
    return decode_e8m0(mx_scale_byte(bits_float(largest), args.element, args.carry));
  const float step =
      fmaxf(bits_float(largest) / (rounding.element == Element::kInt8 ? 127.5F : 448), rounding.least_scale);
  return step == 0 ? 1 : step;
}

NYBBLE_DEVICE float2 round_to_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("{\n.reg .b16 codes;\ncvt.rn.satfinite.e4m3x2.f32 codes, %1, %2;\ncvt.rn.f16x2.e4m3x2 %0, codes;\n}"
      : "=r"(halves)
      : "f"(high), "f"(low));
  return __half22float2(reinterpret_cast<const __half2&>(halves));
#else
  return {minifloat(Element::kE4M3).round(low), minifloat(Element::kE4M3).round(high)};
#endif
}

// The quotients of IEEE division, as far as a byte can tell, in a third of the instructions. With a correctly rounded
// inverse, one correction by the exact remainder gives the correctly rounded quotient (Markstein). The bounds keep that
// remainder from underflow, and the quotient from overflow.
NYBBLE_DEVICE void divide(Chunk& chunk, float step, bool is_bounded) {
  if (step > 0x1p-60F && step < 0x1p60F && (is_bounded || largest_bits(chunk) < float_bits(0x1p60F))) {
    const float inverse = __frcp_rn(step);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float rough = __fmul_rn(chunk.values[j], inverse);
      chunk.values[j] = fmaf(-fmaf(rough, step, -chunk.values[j]), inverse, rough);
    }
  } else {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) chunk.values[j] /= step;
  }
}

// ActivationRounding::scale() and quantize() for NVFP4. The stored scale is left out of the values.
NYBBLE_DEVICE void round_to_nvfp4(const Prologue& args, Chunk& chunk) {
  constexpr Minifloat kCodes = minifloat(Element::kE2M1);
  const uint32_t bits = reduce_lanes(largest_bits(chunk), kNvBlock / kChunk, Larger());
  const float stored = args.rounding.stored_scale;
  const bool is_inverse = args.rounding.rule == ScaleRule::kTwoLevelInverse;
  const float wanted = bits_float(bits) / (kCodes.max * (is_inverse ? 1 : stored)) * (is_inverse ? stored : 1);
  const float rounded = round_to_e4m3(fmaxf(wanted, args.rounding.least_scale), 0).x;
  const float block = bits >= 0x7F800000 ? NAN : (rounded == 0 ? 1 : rounded);
  const float step = is_inverse ? block / stored : block * stored;
  divide(chunk, step, false);
#pragma unroll
  for (int j = 0; j < kChunk; ++j) chunk.values[j] = kCodes.round(chunk.values[j]) * block;
}

// Leaves the codes of plain bytes, and returns the step. `step` is the token's or the stored one, unless each group has
// its own. With `is_stored_in_bytes`, the store rounds and clamps.
NYBBLE_DEVICE float round_to_bytes(const Prologue& args, float step, bool is_stored_in_bytes, Chunk& chunk) {
  const ActivationRounding& rounding = args.rounding;
  if (rounding.group > 0) {
    // A count that is known unrolls the shuffles.
    const uint32_t own = largest_bits(chunk);
    step = byte_step(args, rounding.group == kByteStepInputs ? reduce_lanes(own, kByteStepInputs / kChunk, Larger())
                                                             : reduce_lanes(own, rounding.group / kChunk, Larger()));
  }
  float* v = chunk.values;
  if (rounding.element == Element::kInt8 && rounding.by_reciprocal) {
    const float inverse = 1 / step;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) chunk.values[j] *= inverse;
  } else {
    divide(chunk, step, rounding.rule != ScaleRule::kStatic);
  }
  if (is_stored_in_bytes) return step;
  if (rounding.element == Element::kInt8) {
#pragma unroll
    for (int j = 0; j < kChunk; ++j)
      chunk.values[j] = chunk.values[j] > 127 ? 127 : (chunk.values[j] < -128 ? -128 : rintf(chunk.values[j]));
  } else {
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
