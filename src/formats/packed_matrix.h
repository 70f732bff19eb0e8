#pragma once

// Quantized weights as plain row-major arrays of codes and scales, the form in which the Python ops exchange them with
// other programs.

#include "formats/bit_strings.h"
#include "formats/weights.h"

namespace nybble {

struct PackedMatrix {
  WeightFormat format;
  int rows = 0;
  int columns = 0;
  uint8_t* codes = nullptr;      // each row a bit string, from a byte's border
  void* scales = nullptr;        // [rows, groups]: the codes of 8-bit scales, or else floats
  uint8_t* zeros = nullptr;      // [rows, groups], if the format has them
  float* outer_scale = nullptr;  // one value, if the format has it

  NYBBLE_SHARED bool has_byte_scales() const { return !is_wide_float(format.scale); }
  NYBBLE_SHARED uint8_t* row_codes(size_t row) const { return codes + row * field_bytes(columns, format.element); }
  NYBBLE_SHARED size_t group_index(size_t row, int group) const { return row * format.groups(columns) + group; }

  NYBBLE_SHARED void set_scale(size_t index, float scale, uint8_t zero) const {
    if (has_byte_scales()) static_cast<uint8_t*>(scales)[index] = encode(format.scale, scale);
    if (!has_byte_scales()) static_cast<float*>(scales)[index] = scale;
    if (format.zero_points) zeros[index] = zero;
  }

  // The rest is for arrays in host memory.
  void store(int first_row, const WeightPanel& panel) const;
  // Changes float scales to the narrowest type that holds them all.
  void narrow_scale_type();
};

// Some of its rows. The arrays must outlive this.
class PackedMatrixRows : public WeightSource {
 public:
  PackedMatrixRows(const PackedMatrix& matrix, Range rows)
      : WeightSource(matrix.format, rows.size(), matrix.columns), matrix_(matrix), first_row_(rows.begin) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override;
  float outer_scale() const override { return format().has_outer_scale() ? *matrix_.outer_scale : 1; }

 private:
  PackedMatrix matrix_;
  int first_row_;
};

}  // namespace nybble
