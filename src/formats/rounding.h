#pragma once

// How a group of activations or weights gets its scale and is rounded, shared by the host and the CUDA kernels.

#include "formats/element.h"

namespace nybble {

inline constexpr int kMxBlock = 32;

// With a the largest magnitude of the group, and emax the exponent of the element's largest value:
enum class ScaleRule : uint8_t {
  kEven,    // 2^(floor(log2 a') - emax), a' being a rounded half up to the element's mantissa
  kFloor,   // 2^(floor(log2 a) - emax), as in the OCP specification
  kCeil,    // 2^(ceil(log2 a) - emax)
  kRceil,   // 2^ceil(log2(a / largest value))
  kAbsMax,  // a / largest value, which for int8 is 127.5
};

NYBBLE_SHARED constexpr bool is_power_of_two_rule(ScaleRule rule) { return rule < ScaleRule::kAbsMax; }

// The E8M0 byte of a group by one of the power-of-two rules. A non-finite group gets NaN.
NYBBLE_SHARED uint8_t mx_scale_byte(float largest, const Minifloat& element, ScaleRule rule) {
  constexpr uint32_t kMantissa = 0x7FFFFF;
  if (float_bits(largest) >= 0x7F800000) return 255;
  uint32_t carry = 0;
  if (rule == ScaleRule::kEven) carry = 1U << (22 - element.mantissa_bits);
  if (rule == ScaleRule::kCeil) carry = kMantissa;
  if (rule == ScaleRule::kRceil) carry = kMantissa - (float_bits(element.max) & kMantissa);
  const int byte = static_cast<int>((float_bits(largest) + carry) >> 23) - element.max_exponent;
  return static_cast<uint8_t>(byte < 0 ? 0 : byte);
}

// The larger magnitude, by bit pattern so that NaN wins and reaches the scale.
NYBBLE_SHARED float larger_magnitude(float largest, float value) {
  const uint32_t bits = float_bits(value) & 0x7FFFFFFF;
  return bits_float(bits > float_bits(largest) ? bits : float_bits(largest));
}

// Replaces each input x of a linear layer by quantize(x / s) * s.
struct ActivationRounding {
  Element element = Element::kE2M1;
  ScaleRule rule = ScaleRule::kEven;
  int group = kMxBlock;  // consecutive inputs of a token that share s; 0 for all of them

  bool operator==(const ActivationRounding&) const = default;

  NYBBLE_SHARED float scale(float largest) const {
    if (is_power_of_two_rule(rule)) return decode_e8m0(mx_scale_byte(largest, minifloat(element), rule));
    const float step = largest / (element == Element::kInt8 ? 127.5F : minifloat(element).max);
    return step == 0 ? 1.0F : step;
  }

  // The element nearest to `scaled`, as a float.
  NYBBLE_SHARED float quantize(float scaled) const {
    if (element != Element::kInt8) return minifloat(element).round(scaled);
    const float code = rintf(scaled);
    return code > 127 ? 127.0F : (code < -128 ? -128.0F : code);
  }
};

}  // namespace nybble
