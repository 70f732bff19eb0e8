// Vector types and the arithmetic that several kernels share. Like every -inl.h file, compiled once for each target.

#if defined(NYBBLE_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_VECTORS_INL_H
#undef NYBBLE_CPU_VECTORS_INL_H
#else
#define NYBBLE_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "formats/element.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
constexpr FloatTag kF32;
constexpr hn::Repartition<int32_t, FloatTag> kI32;
constexpr hn::Repartition<uint32_t, FloatTag> kU32;
constexpr hn::Repartition<int16_t, FloatTag> kI16;
constexpr hn::Repartition<uint16_t, FloatTag> kU16;
constexpr hn::Repartition<uint8_t, FloatTag> kU8;
using Ints = hn::Vec<decltype(kI32)>;
using Words = hn::Vec<decltype(kU16)>;
using Bytes = hn::Vec<decltype(kU8)>;

constexpr int kLanes = hn::MaxLanes(kF32);
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;
constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;

// As many narrow values as a vector has floats.
template <typename T>
HWY_INLINE auto load_narrow(const void* values) {
  return hn::LoadU(hn::Rebind<T, FloatTag>(), static_cast<const T*>(values));
}

// The two bf16 values of each 32-bit lane.
HWY_INLINE Floats low_bf16(Ints pairs) { return hn::BitCast(kF32, hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Floats high_bf16(Ints pairs) { return hn::BitCast(kF32, hn::And(pairs, hn::Set(kI32, -0x10000))); }

HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kF32, values)); }

// e^x for x <= 0, good to 2e-7. Exactly 0 below -87, and NaN for NaN.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  // The sum's low bits hold the biased exponent of 2^n, n being x / ln 2 rounded.
  const Floats shifter = hn::Set(kF32, 0x1.8p23F + 127);
  const Floats shifted = hn::MulAdd(x, hn::Set(kF32, 1.44269504F), shifter);
  const Floats n = hn::Sub(shifted, shifter);
  // ln 2 in two parts, the first short enough for an exact product.
  const Floats rest =
      hn::NegMulAdd(n, hn::Set(kF32, 1.42860682e-6F), hn::NegMulAdd(n, hn::Set(kF32, 0.693145751953125F), x));
  Floats series = hn::Set(kF32, 1.0F / 5040);
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, hn::Set(kF32, coefficient));
  }
  const Floats power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kI32, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kF32, -87.0F)), hn::Mul(series, power));
}

// `factor` times the sigmoid of x.
HWY_INLINE Floats sigmoid(Floats x, Floats factor) {
  const Floats one = hn::Set(kF32, 1);
  const Floats small = exp_nonpositive(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::Mul(factor, hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), small, one)), hn::Add(one, small));
}
HWY_INLINE Floats silu(Floats x) { return sigmoid(x, x); }

// RmsNorm in place. Both arrays are padded with zeros to whole vectors.
HWY_INLINE void normalize(float* values, int count, const float* weight, float epsilon) {
  Floats squares = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = hn::LoadU(kF32, values + i);
    squares = hn::MulAdd(x, x, squares);
  }
  const Floats inverse = hn::Set(kF32, 1 / std::sqrt(static_cast<double>(sum_of(squares)) / count + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(kF32, values + i), inverse), hn::LoadU(kF32, weight + i)), kF32, values + i);
  }
}

// Calls `body` with `count`, which is 1 .. kMax, as a compile-time constant.
template <int kMax, typename Body>
HWY_INLINE void with_constant(int count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>());
}

// Asks for the memory at an offset from `base`. It may lie past the end of any array.
HWY_INLINE void prefetch(const void* base, size_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not be moved past its array.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// For memory that is about to be written, and that other cores may have read. Stores would wait for it one by one.
HWY_INLINE void prefetch_to_write(const void* start, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kCacheLine) {
#if HWY_ARCH_X86
    asm("prefetchw %0" : : "m"(static_cast<const char*>(start)[at]));
#else
    __builtin_prefetch(static_cast<const char*>(start) + at, 1);
#endif
  }
}

// Asks for a stream a few bytes at a time. A burst would fill the core's queue of misses, and stall the arithmetic.
class Lookahead {
 public:
  Lookahead(const void* base, unsigned offset, unsigned bytes) : base_(base), offset_(offset), bytes_(bytes) {}

  // Asks for the next of kParts equal parts.
  template <int kParts>
  HWY_INLINE void step() {
    const unsigned part = (bytes_ + kParts - 1) / kParts;
    for (unsigned line = 0; line < part; line += kCacheLine) prefetch(base_, offset_ + line);
    offset_ += part;
  }

 private:
  const void* base_;
  unsigned offset_;
  unsigned bytes_;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
