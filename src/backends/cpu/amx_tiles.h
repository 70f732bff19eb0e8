#pragma once

// AMX's instructions, for the loops of amx.cpp and of cpu_amx. They are written out, since GCC 12's intrinsics do not
// say what memory they read.
//
// Tiles 0 to 3 hold sums, 4 and 5 rows of inputs, and 6 and 7 weights. The CPU does not rename them, so the loops take
// turns among them.

#include <utility>

#include "backends/cpu/amx.h"
#include "backends/cpu/packing.h"

#if defined(__x86_64__)
namespace nybble::cpu::amx {

inline constexpr int kLanes = 16;
inline constexpr int kRowFloats = kPanelVectors * kLanes;  // of a panel's sums
inline constexpr int kFirstInputs = 4;
inline constexpr int kFirstWeights = 6;

template <int kTile>
void load(const void* rows, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(kTile) : "memory");
}
// The same, for rows that should not stay in the L1 cache.
template <int kTile>
void stream(const void* rows, size_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
void store(void* rows, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}
template <bool kIsInteger, int kSums, int kInputs, int kWeights>
void multiply() {
  if constexpr (kIsInteger) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
  }
}

// 32 inputs of a panel in bf16, with a pair of them in each lane.
struct BlockWeights {
  const uint8_t* first;
  size_t vector_bytes;  // from one vector of outputs to the next
  size_t pair_bytes;    // and from one pair of inputs to the next
};

// The tiles keep the sums of their rows by a panel's outputs from here until store_sums().
inline void clear_sums() { clear<0>(), clear<1>(), clear<2>(), clear<3>(); }

// To each sum this adds one number: an fp32 chain over the first halves of the pairs, plus one over the second halves.
// Subnormals count as zero throughout. kTurn counts the blocks.
template <int kTurn>
__attribute__((always_inline)) inline void add_block(const void* inputs, size_t row_bytes,
                                                     const BlockWeights& weights) {
  constexpr int kInputs = kFirstInputs + kTurn % 2;
  stream<kInputs>(inputs, row_bytes);
  [&]<int... kVectors>(std::integer_sequence<int, kVectors...>) __attribute__((always_inline)) {
    ((load<kFirstWeights + kVectors % 2>(weights.first + kVectors * weights.vector_bytes, weights.pair_bytes),
      multiply<false, kVectors, kInputs, kFirstWeights + kVectors % 2>()),
     ...);
  }(std::make_integer_sequence<int, kPanelVectors>());
}

// As [row][vector][lane].
inline void store_sums(float* sums) {
  constexpr size_t kStride = kRowFloats * sizeof(float);
  store<0>(sums, kStride);
  store<1>(sums + kLanes, kStride);
  store<2>(sums + 2 * kLanes, kStride);
  store<3>(sums + 3 * kLanes, kStride);
}

// Asks for a stream a few lines at a time, as Lookahead does. kLevel is that of __builtin_prefetch.
template <int kLevel>
class Prefetcher {
 public:
  Prefetcher(const void* start, size_t bytes, int turns)
      : next_(reinterpret_cast<uintptr_t>(start)),
        end_(next_ + bytes),
        lines_(ceil_div(static_cast<int>(bytes), kTileBytes * turns)) {}

  __attribute__((always_inline)) void turn() {
    if (next_ >= end_) return;
    for (int i = 0; i < lines_; ++i, next_ += kTileBytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not be moved past its array.
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, kLevel);
    }
  }

 private:
  uintptr_t next_;
  uintptr_t end_;
  int lines_;
};

}  // namespace nybble::cpu::amx
#endif
