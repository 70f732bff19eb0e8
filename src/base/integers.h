#pragma once

// Integer helpers that host code and CUDA kernels share: rounded division, a range of indices, and counter-based random
// numbers.

#include <cstdint>

// Marks what the host and the CUDA kernels share, so that both compute the same bits.
#ifdef __CUDACC__
#define NYBBLE_SHARED __host__ __device__ __forceinline__
#else
#define NYBBLE_SHARED inline
#endif

namespace nybble {

template <typename T, typename U>
NYBBLE_SHARED constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T, typename U>
NYBBLE_SHARED constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The indices begin .. end - 1. May be empty.
struct Range {
  int begin = 0;
  int end = 0;

  constexpr int size() const { return end - begin; }
};

// A bijection whose every output bit depends on every input bit: the finaliser of SplitMix64.
NYBBLE_SHARED constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Number `index` of the random stream `key`. No state, so any thread or device can draw any number.
NYBBLE_SHARED constexpr uint64_t random_bits(uint64_t key, uint64_t index) {
  return mix_bits(key + (index + 1) * 0x9E3779B97F4A7C15ULL);
}

}  // namespace nybble
