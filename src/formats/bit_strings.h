#pragma once

// Little-endian strings of fields as wide as an element: field 0 is in the lowest bits of the first byte. The plain and
// packed layouts, and the export, keep their codes so.

#include "formats/element.h"

namespace nybble {

NYBBLE_SHARED constexpr size_t field_bytes(size_t count, Element element) {
  return ceil_div(count * bit_width(element), 8);
}

NYBBLE_SHARED uint32_t get_field(const uint8_t* bytes, int bits, size_t index) {
  const size_t first = index * bits;
  uint64_t word = 0;
  for (size_t byte = ceil_div(first + bits, 8); byte-- > first / 8;) word = word << 8 | bytes[byte];
  return static_cast<uint32_t>((word >> (first % 8)) & ((uint64_t{1} << bits) - 1));
}

// Writes code(0) .. code(count - 1).
template <typename Code>
NYBBLE_SHARED void put_fields(uint8_t* bytes, Element element, int count, Code code) {
  const int bits = bit_width(element);
  uint64_t pending = 0;
  int pending_bits = 0;
  for (int i = 0; i < count; ++i) {
    pending |= static_cast<uint64_t>(code(i)) << pending_bits;
    for (pending_bits += bits; pending_bits >= 8; pending_bits -= 8, pending >>= 8) *bytes++ = pending & 0xFF;
  }
  if (pending_bits > 0) *bytes = pending;
}

}  // namespace nybble
