#pragma once

// Eight consecutive values of a row in one thread's registers, which is 16 bytes of bf16. The prologues of GEMMs and
// RoPE work in these.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/prologue_launches.h"

namespace nybble::cuda {

// Loops over these go by index. nvcc 13.0 may leave a range-for rolled, which moves the array to local memory.
struct Chunk {
  float values[kChunk];
};

NYBBLE_DEVICE Chunk load_floats(const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0];
  const float4 high = reinterpret_cast<const float4*>(from)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

NYBBLE_DEVICE Chunk widened(const uint4& vector) {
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

// Two neighbouring lanes hold a chunk of bytes each. Each gets its half of the 16 in which the two chunks alternate.
NYBBLE_DEVICE uint2 interleaved(uint2 bytes) {
  const bool odd = threadIdx.x % 2 != 0;
  const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? bytes.x : bytes.y, 1);
  const uint32_t lower = odd ? other : bytes.x;
  const uint32_t upper = odd ? bytes.y : other;
  return {__byte_perm(lower, upper, 0x5140), __byte_perm(lower, upper, 0x7362)};
}

}  // namespace nybble::cuda
