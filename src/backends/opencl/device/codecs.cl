// Number formats, as formats/element.h defines them.
//
// A narrow float is a half once its bits are in their places, but for a power of two. vload_half() widens that on any
// device, and may not flush subnormals.

INLINE float8 widen_halves(uint4 pairs) { return vload_half8(0, (const half*)&pairs); }

INLINE float widen_half(uint code) {
  const ushort bits = code;
  return vload_half(0, (const half*)&bits);
}

INLINE float8 widen_bf16(uint4 pairs) { return as_float8((uint8)(pairs << 16, pairs & 0xFFFF0000u)).s04152637; }

// These come out as 2^-8 of an E4M3 value, and its NaN as a number.
INLINE float8 widen_bytes(uint2 bytes, bool is_e4m3) {
  const uint4 pairs = (uint4)(bytes << 8, bytes).s0213 & 0xFF00FF00u;
  return widen_halves(is_e4m3 ? (pairs & 0x80008000u) | (pairs >> 1 & 0x3F803F80u) : pairs).s02134657;
}

INLINE int bit_width(int element) {
  if (element == ELEMENT_FP32) return 32;
  if (element == ELEMENT_FP16 || element == ELEMENT_BF16) return 16;
  if (element == ELEMENT_E2M1 || element == ELEMENT_INT4) return 4;
  return element == ELEMENT_E2M3 || element == ELEMENT_E3M2 ? 6 : 8;
}

INLINE float decode_minifloat(uint code, int bits, int mantissa_bits, float unit) {
  return widen_half(code >> (bits - 1) << 15 | (code & ((1u << (bits - 1)) - 1)) << (10 - mantissa_bits)) * unit;
}

INLINE float decode(int element, uint code) {
  switch (element) {
    case ELEMENT_FP32:
      return as_float(code);
    case ELEMENT_FP16:
      return widen_half(code);
    case ELEMENT_BF16:
      return as_float(code << 16);
    case ELEMENT_E2M1:
      return decode_minifloat(code, 4, 1, 0x1p14f);
    case ELEMENT_E2M3:
      return decode_minifloat(code, 6, 3, 0x1p14f);
    case ELEMENT_E3M2:
      return decode_minifloat(code, 6, 2, 0x1p12f);
    case ELEMENT_E4M3:
      return (code & 0x7F) == 0x7F ? NAN : decode_minifloat(code, 8, 3, 0x1p8f);
    case ELEMENT_E5M2:
      return widen_half(code << 8);
    case ELEMENT_E8M0:
      return as_float(code << 23 | (code == 0 || code == 255 ? 0x400000u : 0));
    default:
      return code;
  }
}

// Of a little-endian string of bits.
INLINE uint get_field(global const uchar* bytes, int bits, int index) {
  const uint first = (uint)index * bits;
  uint word = 0;
  for (uint byte = (first + bits + 7) / 8; byte > first / 8; --byte) word = word << 8 | bytes[byte - 1];
  return word >> first % 8 & UINT_MAX >> (32 - bits);
}

INLINE ushort encode_bf16(float value) {
  const uint bits = as_uint(value);
  return (isnan(value) ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// To nearest, ties to even. It saturates, and keeps NaN.
INLINE float round_minifloat(float value, int mantissa_bits, int bias, float top) {
  const float magnitude = fabs(value) > top ? top : fabs(value);
  const uint binade = max(as_uint(magnitude) & 0x7F800000u, (uint)(128 - bias) << 23);
  const float shifter = as_float(binade + ((23u - mantissa_bits) << 23));
  return copysign((magnitude + shifter) - shifter, value);
}

INLINE float round_e4m3(float value) { return round_minifloat(value, 3, 7, 448); }

INLINE uchar encode_e4m3(float value) {
  ushort bits;
  vstore_half(round_e4m3(value) * 0x1p-8f, 0, (half*)&bits);
  return isnan(value) ? 0x7F : (bits >> 8 & 0x80) | (bits >> 7 & 0x7F);
}

// A tie must round as on the host. Where the device does not promise that, one more step nearly always gives it.
INLINE float divide(float a, float b) {
  const float quotient = a / b;
#if EXACT_DIVISION
  return quotient;
#else
  return isfinite(quotient) ? quotient + fma(-quotient, b, a) / b : quotient;
#endif
}

// One weight of a row in the emulation's layout.
INLINE float plain_weight(struct Strips strips, global const uchar* row, int column) {
  const int bits = bit_width(strips.element);
  const float value = decode(strips.element, get_field(row, bits, column));
  if (bits > 8) return value;
  const int group = column / strips.group;
  const int zero = strips.has_zeros ? get_field(row + strips.zeros_at, bits, group) : strips.middle_code;
  return (value - zero) * decode(strips.scale, get_field(row + strips.scales_at, bit_width(strips.scale), group));
}
