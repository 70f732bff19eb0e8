#pragma once

// The steps that prepare a GEMM's input. A thread takes eight consecutive inputs, so a rounding group or a Hadamard
// block is a run of lanes. prologue.cu and the GEMV share them.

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
        inverse_inputs(1.0F / input.columns) {}

  Minifloat element;
  uint32_t carry;
  float inverse_inputs;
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

}  // namespace nybble::cuda
