#pragma once

// How blocks of one kernel hand small results to one of them, for less than a fence and a counter cost. Each word of
// the mailbox says by itself whether it has come, so the reader just loads it until it has, and then empties it for the
// next kernel. The GPU starts blocks in order, so a block may wait for any before it, but for later ones only if all of
// those that wait fit the GPU at once.

#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda {

// A NaN, in fp32 and as two bf16. Context::mailbox starts full of them.
inline constexpr uint32_t kNoMail = 0xFFFFFFFF;

NYBBLE_DEVICE void store_mail(uint32_t* box, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(box), "r"(word) : "memory");
}
NYBBLE_DEVICE void store_mail(uint4* box, const uint4& w) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(box), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w)
               : "memory");
}

// The one value that would not be seen becomes another NaN.
NYBBLE_DEVICE uint32_t as_mail(uint32_t word) { return min(word, kNoMail - 1); }
NYBBLE_DEVICE void post(uint32_t* box, uint32_t word) { store_mail(box, as_mail(word)); }
NYBBLE_DEVICE void post(uint4* box, const float4& values) {
  store_mail(box, {as_mail(float_bits(values.x)), as_mail(float_bits(values.y)), as_mail(float_bits(values.z)),
                   as_mail(float_bits(values.w))});
}

NYBBLE_DEVICE void empty_box(uint32_t* box) { store_mail(box, kNoMail); }
NYBBLE_DEVICE void empty_box(uint4* box) { store_mail(box, {kNoMail, kNoMail, kNoMail, kNoMail}); }

NYBBLE_DEVICE uint32_t peek(const uint32_t* box) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(box) : "memory");
  return word;
}
NYBBLE_DEVICE uint4 peek(const uint4* box) {
  uint4 w;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "l"(box)
               : "memory");
  return w;
}

NYBBLE_DEVICE float4 as_floats(const uint4& w) {
  return {bits_float(w.x), bits_float(w.y), bits_float(w.z), bits_float(w.w)};
}

NYBBLE_DEVICE uint32_t largest_word(uint32_t word) { return word; }
NYBBLE_DEVICE uint32_t largest_word(const uint4& w) { return max(max(w.x, w.y), max(w.z, w.w)); }

// Waits for the first `count` of the boxes that `box_at(i)` names, all at once, and empties them.
template <typename Mail, int kBatch>
NYBBLE_DEVICE void collect(Mail (&mail)[kBatch], int count, const auto& box_at) {
  for (uint32_t largest = kNoMail; largest == kNoMail;) {
    largest = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) mail[i] = i < count ? peek(box_at(i)) : Mail{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) largest = max(largest, largest_word(mail[i]));
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i < count) empty_box(box_at(i));
  }
}

}  // namespace nybble::cuda
