#pragma once

// The layout of the emulation kernels: any format, still packed, and simple enough to be plainly right.

#include "formats/bit_strings.h"
#include "formats/weights.h"

namespace nybble {

// Each row holds its codes, then its scales, then its zero points, each as a little-endian bit string from a byte's
// border.
class PlainLayout {
 public:
  PlainLayout(const WeightFormat& format, int columns);

  NYBBLE_SHARED size_t row_bytes() const { return row_bytes_; }

  // `packed` is row_bytes() long.
  void pack(const WeightPanel& panel, int row, uint8_t* packed) const;

  NYBBLE_SHARED float weight(const uint8_t* packed, int column) const {
    const int bits = bit_width(format_.element);
    const float value = decode(format_.element, get_field(packed, bits, column));
    if (!format_.has_scales()) return value;
    const int group = format_.group_of(column);
    int zero = is_integer(format_.element) ? middle_code(format_.element) : 0;
    if (format_.zero_points) zero = static_cast<int>(get_field(packed + zeros_at_, bits, group));
    return (value - zero) * decode(format_.scale, get_field(packed + scales_at_, bit_width(format_.scale), group));
  }

 private:
  WeightFormat format_;
  size_t scales_at_;
  size_t zeros_at_;
  size_t row_bytes_;
};

}  // namespace nybble
