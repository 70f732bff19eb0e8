// Integer dot products over a block of up to 32 inputs, for cpu_int8. Highway 1.0 lacks these instructions, so each
// target's are written out.
//
// x86 multiplies unsigned weights by signed activations, so weights arrive with an offset, and a sum starts from a
// correction of minus that offset times the activations. Every way gives the exact integer. A Dot provides:
//   Code                        the type of an activation, and of a weight in a register; a lane holds 4 bytes of them
//   kSplitCorrection            whether the correction is two int16, for the first and last two bytes of each lane
//   Sum, start, add, finish

#if defined(NYBBLE_CPU_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_DOTS_INL_H
#undef NYBBLE_CPU_DOTS_INL_H
#else
#define NYBBLE_CPU_DOTS_INL_H
#endif

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

// Hides a value from the compiler, which would regroup a chain of integer sums into a tree and spill the tile.
HWY_INLINE Ints pinned(Ints value) {
  auto raw = value.raw;
#if HWY_ARCH_ARM
  asm volatile("" : "+w"(raw));
#else
  asm volatile("" : "+v"(raw));
#endif
  return Ints{raw};
}

// The same for an address, or the compiler would load a block's inputs once for all turns of a loop, and spill them.
template <typename T>
HWY_INLINE const T* hidden(const T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Four products of bytes in one instruction: VNNI or SDOT. On Arm the weights are signed.
struct QuadDot {
  using Code = int8_t;
  using Sum = Ints;
  static constexpr bool kSplitCorrection = false;
  static constexpr int kSumRegisters = 1;

  static HWY_INLINE Sum start(int32_t correction) { return hn::Set(kI32, correction); }
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    auto raw = sum.raw;
#if HWY_ARCH_ARM
    asm(".arch armv8.2-a+crypto+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(raw) : "w"(weights.raw), "w"(inputs.raw));
#elif HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(weights.raw), "v"(inputs.raw));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(weights.raw), "x"(inputs.raw));
#endif
    sum.raw = raw;
  }
  static HWY_INLINE Ints finish(Sum sum) { return sum; }
};

#if HWY_ARCH_X86

#undef NYBBLE_INTRINSIC
#if HWY_TARGET == HWY_AVX3
#define NYBBLE_INTRINSIC(name) _mm512_##name
#elif HWY_TARGET == HWY_AVX2
#define NYBBLE_INTRINSIC(name) _mm256_##name
#else
#define NYBBLE_INTRINSIC(name) _mm_##name
#endif

// For weights of at most 15 in magnitude. A 16-bit half of a lane sums 16 products, at most 30,720 once corrected, so
// it may wrap on the way and is widened only once a block.
struct NarrowDot {
  using Code = int8_t;
  using Sum = Ints;
  static constexpr bool kSplitCorrection = true;
  static constexpr int kSumRegisters = 1;

  static HWY_INLINE Sum start(int32_t correction) { return hn::Set(kI32, correction); }
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    sum = pinned(Ints{NYBBLE_INTRINSIC(add_epi16)(sum.raw, NYBBLE_INTRINSIC(maddubs_epi16)(weights.raw, inputs.raw))});
  }
  static HWY_INLINE Ints finish(Sum sum) { return Ints{NYBBLE_INTRINSIC(madd_epi16)(sum.raw, hn::Set(kI16, 1).raw)}; }
};

// For weights of at most 127 with their offset, so that the sum of two products fits 16 bits.
struct PairDot : QuadDot {
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    sum = pinned(hn::Add(sum, NarrowDot::finish(Ints{NYBBLE_INTRINSIC(maddubs_epi16)(weights.raw, inputs.raw)})));
  }
};

// For 8-bit weights, whose products would saturate the byte instruction: both sides are 16 bits wide.
struct WideDot {
  using Code = int16_t;
  using Sum = Ints;
  static constexpr bool kSplitCorrection = false;
  static constexpr int kSumRegisters = 1;

  static HWY_INLINE Sum start(int32_t correction) { return hn::Set(kI32, correction); }
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    sum = pinned(hn::Add(sum, Ints{NYBBLE_INTRINSIC(madd_epi16)(weights.raw, inputs.raw)}));
  }
  static HWY_INLINE Ints finish(Sum sum) { return sum; }
};

// The same in one instruction, for where QuadDot runs.
struct FusedWideDot : WideDot {
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    auto raw = sum.raw;
#if HWY_TARGET == HWY_AVX3
    asm("vpdpwssd %2, %1, %0" : "+v"(raw) : "v"(weights.raw), "v"(inputs.raw));
#else
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(raw) : "x"(weights.raw), "x"(inputs.raw));
#endif
    sum.raw = raw;
  }
};

// Of each word's even or odd bytes, the product of the unsigned one in `a` and the signed one in `b`.
HWY_INLINE Ints byte_products(Bytes a, Bytes b, bool odd) {
  const Words chosen = hn::And(hn::BitCast(kU16, a), hn::Set(kU16, odd ? 0xFF00 : 0x00FF));
  return Ints{NYBBLE_INTRINSIC(maddubs_epi16)(chosen.raw, b.raw)};
}

#else

// For weights of at most 30 with their offset. Each 16-bit lane sums 8 products, at most 30,720.
struct NarrowDot {
  using Code = int8_t;
  struct Sum {
    int16x8_t low, high;
    int32_t correction;
  };
  static constexpr bool kSplitCorrection = false;
  static constexpr int kSumRegisters = 2;

  static HWY_INLINE Sum start(int32_t correction) { return {vdupq_n_s16(0), vdupq_n_s16(0), correction}; }
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    const int8x16_t w = vreinterpretq_s8_s32(weights.raw);
    const int8x16_t x = vreinterpretq_s8_s32(inputs.raw);
    sum.low = vmlal_s8(sum.low, vget_low_s8(w), vget_low_s8(x));
    sum.high = vmlal_high_s8(sum.high, w, x);
  }
  static HWY_INLINE Ints finish(const Sum& sum) {
    return hn::Add(Ints(vpaddq_s32(vpaddlq_s16(sum.low), vpaddlq_s16(sum.high))), hn::Set(kI32, sum.correction));
  }
};

// For 8-bit weights: both sides are 16 bits wide.
struct WideDot {
  using Code = int16_t;
  struct Sum {
    int32x4_t low, high;
    int32_t correction;
  };
  static constexpr bool kSplitCorrection = false;
  static constexpr int kSumRegisters = 2;

  static HWY_INLINE Sum start(int32_t correction) { return {vdupq_n_s32(0), vdupq_n_s32(0), correction}; }
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    const int16x8_t w = vreinterpretq_s16_s32(weights.raw);
    const int16x8_t x = vreinterpretq_s16_s32(inputs.raw);
    sum.low = vmlal_s16(sum.low, vget_low_s16(w), vget_low_s16(x));
    sum.high = vmlal_high_s16(sum.high, w, x);
  }
  static HWY_INLINE Ints finish(const Sum& sum) {
    return hn::Add(Ints(vpaddq_s32(sum.low, sum.high)), hn::Set(kI32, sum.correction));
  }
};

using PairDot = WideDot;
using FusedWideDot = WideDot;

HWY_INLINE Ints byte_products(Bytes a, Bytes b, bool odd) {
  const auto widen = [odd](auto words) HWY_ATTR { return hn::ShiftRight<8>(odd ? words : hn::ShiftLeft<8>(words)); };
  return hn::BitCast(kI32, hn::Mul(hn::BitCast(kI16, widen(hn::BitCast(kU16, a))), widen(hn::BitCast(kI16, b))));
}

#endif

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
