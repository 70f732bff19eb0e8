// The activation rounding of formats/rounding.h on vectors, bit for bit, for the CPU's GEMM kernels. Counts are
// multiples of the vector length.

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

// The largest power of two that each magnitude reaches. It is infinite for NaN too.
HWY_INLINE Floats binade_of(Floats values) { return hn::And(values, hn::BitCast(kF32, hn::Set(kI32, 0x7F800000))); }

HWY_INLINE Floats round_to(const Minifloat& element, Floats values) {
  const Floats magnitude = at_most(hn::Abs(values), element.max);
  const Floats normal = hn::Max(magnitude, hn::Set(kF32, power_of_two(1 - element.bias)));
  const Ints binade = hn::BitCast(kI32, binade_of(normal));
  const Floats shifter = hn::BitCast(kF32, hn::Add(binade, hn::Set(kI32, (23 - element.mantissa_bits) << 23)));
  return hn::CopySign(hn::Sub(hn::Add(magnitude, shifter), shifter), values);
}

HWY_INLINE Extent extent_of(const ActivationRounding& rounding, const float* values, int count) {
  if (rounding.rule != ScaleRule::kMinMax) return {largest_magnitude(values, count)};
  Floats below = hn::Zero(kF32);
  Floats above = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) {
    below = hn::Max(below, hn::Neg(hn::Load(kF32, values + i)));
    above = hn::Max(above, hn::Load(kF32, values + i));
  }
  return {largest_magnitude(values, count), -max_of(below), max_of(above)};
}

HWY_INLINE Floats round_to_integer(const ActivationRounding& rounding, const GroupScale& scale, Floats values) {
  const Floats zero = hn::Set(kF32, scale.zero);
  const Floats code = rounding.by_reciprocal ? hn::Add(hn::Round(hn::Mul(values, hn::Set(kF32, 1 / scale.step))), zero)
                                             : hn::Round(hn::Add(hn::Div(values, hn::Set(kF32, scale.step)), zero));
  const int middle = middle_code(rounding.element);
  return hn::Sub(hn::Neg(at_most(hn::Neg(at_most(code, middle - 1)), middle)), zero);
}

// Replaces the values of one group by their elements less the zero point, and returns the group's step.
HWY_INLINE float quantize_group(const ActivationRounding& rounding, float* values, int count) {
  const GroupScale scale = rounding.scale(extent_of(rounding, values, count));
  const Minifloat element = minifloat(rounding.element);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = hn::Load(kF32, values + i);
    hn::Store(is_integer(rounding.element) ? round_to_integer(rounding, scale, x)
                                           : round_to(element, hn::Div(x, hn::Set(kF32, scale.step))),
              kF32, values + i);
  }
  return scale.step;
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
