#pragma once

// The interface through which kernels read weights at load. Checkpoints, the quantizer and dummy weights each implement
// WeightSource, and a kernel repacks the panels that it gets.

#include <cstdint>
#include <vector>

#include "base/integers.h"
#include "formats/scheme.h"

namespace nybble {

// A few rows of a weight matrix, unpacked: the one form in which every checkpoint meets every kernel's repacking.
// All arrays are row-major.
struct WeightPanel {
  WeightFormat format;
  int rows = 0;
  int columns = 0;
  int groups = 0;
  std::vector<float> values;   // [rows, columns], wide floats only
  std::vector<uint8_t> codes;  // [rows, columns], all other elements
  std::vector<float> scales;   // [rows, groups], each exact in format.scale; repeated where rows share them
  std::vector<uint8_t> zeros;  // [rows, groups], integers only; filled in even where the format stores none

  // Sizes the arrays that the format uses. Their memory is kept from one panel to the next.
  void reshape(const WeightFormat& new_format, int new_rows, int new_columns);

  size_t index(int row, int column) const { return static_cast<size_t>(row) * columns + column; }
  size_t group_index(int row, int group) const { return static_cast<size_t>(row) * groups + group; }
  // From a panel of the same format and columns.
  void copy_rows(const WeightPanel& from, int first, int count, int to);
  float dequantized(int row, int column) const;
  // Whether an 8-bit float of the row is NaN or infinite.
  bool has_non_finite_code(int row) const;
};

// A weight matrix [outputs, inputs] that has not been loaded yet.
class WeightSource {
 public:
  WeightSource(const WeightFormat& format, int rows, int columns) : format_(format), rows_(rows), columns_(columns) {}
  WeightSource(const WeightSource&) = delete;
  WeightSource& operator=(const WeightSource&) = delete;
  virtual ~WeightSource() = default;

  const WeightFormat& format() const { return format_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }

  // Safe to call from many threads. Either range may be empty, and `columns` starts on a group's border.
  // Some files store the transpose, so panels of 64 rows or more read fastest.
  virtual void read(Range rows, Range columns, WeightPanel& panel) const = 0;
  void read_rows(Range rows, WeightPanel& panel) const { read(rows, {0, columns_}, panel); }
  // Multiplies every weight, on top of the panels' scales.
  virtual float outer_scale() const { return 1; }

 private:
  WeightFormat format_;
  int rows_;
  int columns_;
};

}  // namespace nybble
