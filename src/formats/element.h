#pragma once

// Number formats and their codecs, shared by the host and the CUDA kernels.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/integers.h"

namespace nybble {

// Integer codes are unsigned, and stand for the code minus a zero point. E8M0 is for scales only.
enum class Element : uint8_t { kF32, kF16, kBF16, kE2M1, kE2M3, kE3M2, kE4M3, kE5M2, kInt4, kInt8, kE8M0 };

NYBBLE_SHARED constexpr int bit_width(Element element) {
  switch (element) {
    case Element::kF32:
      return 32;
    case Element::kF16:
    case Element::kBF16:
      return 16;
    case Element::kE2M1:
    case Element::kInt4:
      return 4;
    case Element::kE2M3:
    case Element::kE3M2:
      return 6;
    default:
      return 8;
  }
}

NYBBLE_SHARED constexpr bool is_wide_float(Element element) { return bit_width(element) > 8; }
NYBBLE_SHARED constexpr bool is_integer(Element element) {
  return element == Element::kInt4 || element == Element::kInt8;
}

// The zero point of a symmetric integer format.
NYBBLE_SHARED constexpr int middle_code(Element element) { return 1 << (bit_width(element) - 1); }

NYBBLE_SHARED uint32_t float_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

NYBBLE_SHARED float bits_float(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// For exponents of normal floats, -126 .. 127.
NYBBLE_SHARED float power_of_two(int exponent) { return bits_float(static_cast<uint32_t>(exponent + 127) << 23); }

NYBBLE_SHARED float decode_bf16(uint16_t code) { return bits_float(static_cast<uint32_t>(code) << 16); }

NYBBLE_SHARED uint16_t encode_bf16(float value) {
  const uint32_t bits = float_bits(value);
  const bool nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return static_cast<uint16_t>((nan ? bits | 0x400000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

NYBBLE_SHARED float round_to_bf16(float value) { return decode_bf16(encode_bf16(value)); }

// Byte 0 is a subnormal float and byte 255 is NaN, so a plain shift is not enough.
NYBBLE_SHARED float decode_e8m0(uint8_t byte) {
  return bits_float((static_cast<uint32_t>(byte) << 23) | (byte == 0 || byte == 255 ? 0x400000 : 0));
}

// A float of a sign, an exponent and a mantissa, with subnormals: fp16 and everything narrower.
struct Minifloat {
  int bits;
  int mantissa_bits;
  int bias;
  int max_exponent;
  float max;

  // Rounds to nearest, ties to even, and saturates. NaN stays NaN.
  NYBBLE_SHARED float round(float value) const {
    const float magnitude = clip(value);
    const float shifter = shifter_of(magnitude);
    return copysignf((magnitude + shifter) - shifter, value);
  }

  // The code of round(value). NaN gets the all-ones magnitude, which is NaN in the formats that have one.
  NYBBLE_SHARED uint32_t encode(float value) const {
    const float magnitude = clip(value);
    const float shifter = shifter_of(magnitude);
    const uint32_t steps = float_bits(magnitude + shifter) - float_bits(shifter);
    const uint32_t binades = (float_bits(shifter) - float_bits(shifter_of(0))) >> 23;
    const uint32_t code = magnitude <= max ? (binades << mantissa_bits) + steps : sign_bit() - 1;
    return code | ((float_bits(value) >> 31) << (bits - 1));
  }

  NYBBLE_SHARED float decode(uint32_t code) const {
    const uint32_t field = code & (sign_bit() - 1);
    const uint32_t aligned = field << (23 - mantissa_bits);
    const bool subnormal = (field >> mantissa_bits) == 0;
    const float rebiased = bits_float(aligned + (static_cast<uint32_t>(127 - bias + (subnormal ? 1 : 0)) << 23));
    const float magnitude = rebiased - (subnormal ? power_of_two(1 - bias) : 0.0F);
    // Codes past the largest value are the infinities and NaNs.
    const uint32_t special = magnitude > max ? 0x7F800000 : 0;
    return bits_float(float_bits(magnitude) | special | ((code >> (bits - 1)) << 31));
  }

 private:
  NYBBLE_SHARED uint32_t sign_bit() const { return 1U << (bits - 1); }
  NYBBLE_SHARED float clip(float value) const { return fabsf(value) > max ? max : fabsf(value); }

  // The float whose last bit is worth one step of this format at `magnitude`: adding it rounds.
  NYBBLE_SHARED float shifter_of(float magnitude) const {
    const float smallest_normal = power_of_two(1 - bias);
    const uint32_t binade = float_bits(magnitude > smallest_normal ? magnitude : smallest_normal) & 0x7F800000;
    return bits_float(binade + (static_cast<uint32_t>(23 - mantissa_bits) << 23));
  }
};

NYBBLE_SHARED constexpr Minifloat minifloat(Element element) {
  switch (element) {
    case Element::kE2M1:
      return {4, 1, 1, 2, 6.0F};
    case Element::kE2M3:
      return {6, 3, 1, 2, 7.5F};
    case Element::kE3M2:
      return {6, 2, 3, 4, 28.0F};
    case Element::kE4M3:
      return {8, 3, 7, 8, 448.0F};
    case Element::kE5M2:
      return {8, 2, 15, 15, 57344.0F};
    default:
      return {16, 10, 15, 15, 65504.0F};
  }
}

// The value of a code of any format; for integers, before the zero point is taken off.
NYBBLE_SHARED float decode(Element element, uint32_t code) {
  if (element == Element::kF32) return bits_float(code);
  if (element == Element::kBF16) return decode_bf16(static_cast<uint16_t>(code));
  if (element == Element::kE8M0) return decode_e8m0(static_cast<uint8_t>(code));
  return is_integer(element) ? static_cast<float>(code) : minifloat(element).decode(code);
}

// The nearest code of a float format. For E8M0 the value must be a power of two.
NYBBLE_SHARED uint32_t encode(Element element, float value) {
  if (element == Element::kF32) return float_bits(value);
  if (element == Element::kBF16) return encode_bf16(value);
  if (element == Element::kE8M0) return (float_bits(value) >> 23) & 0xFF;
  if (element == Element::kF16 && fabsf(value) == INFINITY) return value < 0 ? 0xFC00 : 0x7C00;
  return minifloat(element).encode(value);
}

}  // namespace nybble
