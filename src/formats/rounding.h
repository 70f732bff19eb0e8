#pragma once

// How a group of activations or weights gets its scale and is rounded, shared by the host and the CUDA kernels.

#include "formats/element.h"

namespace nybble {

inline constexpr int kMxBlock = 32;
inline constexpr int kNvBlock = 16;

// With a the largest magnitude of the group, emax the exponent of the element's largest value, and t a stored scale:
enum class ScaleRule : uint8_t {
  kEven,             // 2^(floor(log2 a') - emax), a' being a rounded half up to the element's mantissa
  kEvenOneBit,       // the same, with a' rounded to one bit of mantissa whatever the element
  kFloor,            // 2^(floor(log2 a) - emax), as in the OCP specification
  kCeil,             // 2^(ceil(log2 a) - emax)
  kRceil,            // 2^ceil(log2(a / largest value))
  kAbsMax,           // a / largest value, which for int8 is 127.5
  kMinMax,           // integers only: the codes span the group's range and zero, with a zero point
  kStatic,           // t
  kTwoLevel,         // E4M3(a / (largest value * t)) * t
  kTwoLevelInverse,  // E4M3(a / largest value * t) / t
};

NYBBLE_SHARED constexpr bool is_power_of_two_rule(ScaleRule rule) { return rule < ScaleRule::kAbsMax; }

// Added to the bits of a group's largest magnitude, this carries into the exponent where the rule steps up.
NYBBLE_SHARED uint32_t exponent_carry(const Minifloat& element, ScaleRule rule) {
  constexpr uint32_t kMantissa = 0x7FFFFF;
  if (rule == ScaleRule::kEven) return 1U << (22 - element.mantissa_bits);
  if (rule == ScaleRule::kEvenOneBit) return 1U << 21;
  if (rule == ScaleRule::kCeil) return kMantissa;
  return rule == ScaleRule::kRceil ? kMantissa - (float_bits(element.max) & kMantissa) : 0;
}

// The E8M0 byte of a group by one of the power-of-two rules. A non-finite group gets NaN.
NYBBLE_SHARED uint8_t mx_scale_byte(float largest, const Minifloat& element, uint32_t carry) {
  const int byte = static_cast<int>((float_bits(largest) + carry) >> 23) - element.max_exponent;
  return static_cast<uint8_t>(float_bits(largest) >= 0x7F800000 ? 255 : (byte < 0 ? 0 : byte));
}

NYBBLE_SHARED uint8_t mx_scale_byte(float largest, const Minifloat& element, ScaleRule rule) {
  return mx_scale_byte(largest, element, exponent_carry(element, rule));
}

// The larger magnitude, by bit pattern so that NaN wins and reaches the scale.
NYBBLE_SHARED float larger_magnitude(float largest, float value) {
  const uint32_t bits = float_bits(value) & 0x7FFFFFFF;
  return bits_float(bits > float_bits(largest) ? bits : float_bits(largest));
}

// What the rules ask of a group. Only kMinMax reads the range, which always takes in zero.
struct Extent {
  float largest = 0;
  float low = 0;
  float high = 0;

  NYBBLE_SHARED void add(float value) {
    *this = {larger_magnitude(largest, value), fminf(low, value), fmaxf(high, value)};
  }
};

struct GroupScale {
  float step = 1;
  float zero = 0;   // as a signed code
  float block = 1;  // `step` without the stored scale
};

// Replaces each input x of a linear layer by quantize(x, s) * s.step, s being the scale of its group.
struct ActivationRounding {
  Element element = Element::kE2M1;
  ScaleRule rule = ScaleRule::kEven;
  int group = kMxBlock;  // consecutive inputs of a token that share s; 0 for all of them
  float stored_scale = 1;
  int stored_zero = 0;
  float least_scale = 0;  // a floor under a / largest value; under two levels, before it is rounded to E4M3
  // An integer code is round(x * (1 / step)) + zero, not round(x / step + zero). The two differ on ties.
  bool by_reciprocal = false;

  bool operator==(const ActivationRounding&) const = default;

  NYBBLE_SHARED bool has_zero_point() const { return rule == ScaleRule::kMinMax || stored_zero != 0; }
  NYBBLE_SHARED bool has_stored_scale() const { return rule >= ScaleRule::kStatic; }
  NYBBLE_SHARED bool has_two_levels() const { return rule > ScaleRule::kStatic; }
  // The stored scale as a factor.
  NYBBLE_SHARED float outer_scale() const {
    return rule == ScaleRule::kTwoLevelInverse ? 1 / stored_scale : stored_scale;
  }

  NYBBLE_SHARED GroupScale scale(const Extent& extent) const {
    const float largest = extent.largest;
    if (is_power_of_two_rule(rule)) {
      const float step = decode_e8m0(mx_scale_byte(largest, minifloat(element), rule));
      return {step, 0, step};
    }
    if (float_bits(largest) >= 0x7F800000) return {NAN, 0, NAN};
    if (rule == ScaleRule::kStatic) return {stored_scale, static_cast<float>(stored_zero), 1};
    const float top = is_integer(element) ? middle_code(element) - 0.5F : minifloat(element).max;
    if (has_two_levels()) {
      const bool inverse = rule == ScaleRule::kTwoLevelInverse;
      const float wanted = inverse ? largest / top * stored_scale : largest / (top * stored_scale);
      const float block = or_one(minifloat(Element::kE4M3).round(fmaxf(wanted, least_scale)));
      return {inverse ? block / stored_scale : block * stored_scale, 0, block};
    }
    const bool spans = rule == ScaleRule::kMinMax;
    const float step = or_one(fmaxf(spans ? (extent.high - extent.low) / (2 * top) : largest / top, least_scale));
    return {step, spans ? clamp_code(-rintf(extent.low / step) - middle_code(element)) : 0, step};
  }

  // The nearest element, less the zero point.
  NYBBLE_SHARED float quantize(float value, const GroupScale& s) const {
    if (!is_integer(element)) return minifloat(element).round(value / s.step);
    return clamp_code(by_reciprocal ? rintf(value * (1 / s.step)) + s.zero : rintf(value / s.step + s.zero)) - s.zero;
  }

 private:
  static NYBBLE_SHARED float or_one(float step) { return step == 0 ? 1.0F : step; }

  // Keeps NaN.
  NYBBLE_SHARED float clamp_code(float code) const {
    const auto middle = static_cast<float>(middle_code(element));
    return code > middle - 1 ? middle - 1 : (code < -middle ? -middle : code);
  }
};

}  // namespace nybble
