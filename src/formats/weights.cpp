#include "formats/weights.h"

#include <algorithm>
#include <span>

namespace nybble {

void WeightPanel::reshape(const WeightFormat& new_format, int new_rows, int new_columns) {
  format = new_format;
  rows = new_rows;
  columns = new_columns;
  groups = format.has_scales() ? format.groups(columns) : 0;
  if (!format.has_scales()) {
    values.resize(index(rows, 0));
    return;
  }
  codes.resize(index(rows, 0));
  scales.resize(group_index(rows, 0));
  if (is_integer(format.element)) zeros.assign(scales.size(), middle_code(format.element));
}

void WeightPanel::copy_rows(const WeightPanel& from, int first, int count, int to) {
  const auto copy = [&](const auto& source, auto& target, size_t width) {
    std::copy_n(source.data() + first * width, count * width, target.data() + to * width);
  };
  if (!format.has_scales()) return copy(from.values, values, columns);
  copy(from.codes, codes, columns);
  copy(from.scales, scales, groups);
  if (is_integer(format.element)) copy(from.zeros, zeros, groups);
}

float WeightPanel::dequantized(int row, int column) const {
  if (!format.has_scales()) return values[index(row, column)];
  const size_t group = group_index(row, format.group_of(column));
  const float zero = is_integer(format.element) ? zeros[group] : 0;
  return (decode(format.element, codes[index(row, column)]) - zero) * scales[group];
}

bool WeightPanel::has_non_finite_code(int row) const {
  if (format.element != Element::kE4M3 && format.element != Element::kE5M2) return false;
  uint8_t largest = 0;
  for (const uint8_t code : std::span(codes).subspan(index(row, 0), columns))
    largest = std::max<uint8_t>(largest, code & 0x7F);
  return !std::isfinite(decode(format.element, largest));
}

}  // namespace nybble
