// formats/rounding.h on vectors, bit for bit. Counts are multiples of the vector length.

#if defined(NYBBLE_CPU_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_ROUNDING_INL_H
#undef NYBBLE_CPU_ROUNDING_INL_H
#else
#define NYBBLE_CPU_ROUNDING_INL_H
#endif

#include "backends/cpu/vectors-inl.h"
#include "formats/rounding.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

// By bit pattern, so that NaN wins and reaches the scale.
HWY_INLINE float largest_magnitude(const float* values, int count) {
  Ints largest = hn::Zero(kI32);
  for (int i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(hn::Load(kF32, values + i))));
  }
  return bits_float(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
}

// Unlike Min, this keeps NaN on every target.
HWY_INLINE Floats at_most(Floats values, float limit) {
  return hn::IfThenElse(hn::Gt(values, hn::Set(kF32, limit)), hn::Set(kF32, limit), values);
}

HWY_INLINE Floats round_to(const Minifloat& element, Floats values) {
  const Floats magnitude = at_most(hn::Abs(values), element.max);
  const Floats normal = hn::Max(magnitude, hn::Set(kF32, power_of_two(1 - element.bias)));
  const Ints binade = hn::And(hn::BitCast(kI32, normal), hn::Set(kI32, 0x7F800000));
  const Floats shifter = hn::BitCast(kF32, hn::Add(binade, hn::Set(kI32, (23 - element.mantissa_bits) << 23)));
  return hn::CopySign(hn::Sub(hn::Add(magnitude, shifter), shifter), values);
}

// Replaces the values of one group by their elements, and returns the group's scale.
HWY_INLINE float quantize_group(const ActivationRounding& rounding, float* values, int count) {
  const float scale = rounding.scale(largest_magnitude(values, count));
  const Minifloat element = minifloat(rounding.element);
  for (int i = 0; i < count; i += kLanes) {
    const Floats scaled = hn::Div(hn::Load(kF32, values + i), hn::Set(kF32, scale));
    hn::Store(rounding.element == Element::kInt8 ? hn::Neg(at_most(hn::Neg(at_most(hn::Round(scaled), 127)), 128))
                                                 : round_to(element, scaled),
              kF32, values + i);
  }
  return scale;
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
