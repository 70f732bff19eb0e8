#include "formats/packed_matrix.h"

#include <algorithm>
#include <span>

namespace nybble {

void PackedMatrix::store(int first_row, const WeightPanel& panel) const {
  for (int row = 0; row < panel.rows; ++row) {
    put_fields(row_codes(first_row + row), format.element, columns,
               [&](int column) { return panel.codes[panel.index(row, column)]; });
  }
  for (size_t i = 0; i < panel.scales.size(); ++i)
    set_scale(group_index(first_row, 0) + i, panel.scales[i], format.zero_points ? panel.zeros[i] : 0);
}

void PackedMatrix::narrow_scale_type() {
  if (has_byte_scales()) return;
  const std::span values(static_cast<const float*>(scales), group_index(rows, 0));
  format.scale = Element::kF32;
  for (const Element type : {Element::kF16, Element::kBF16}) {
    if (std::ranges::all_of(values, [&](float value) { return decode(type, encode(type, value)) == value; }))
      format.scale = type;
  }
}

void PackedMatrixRows::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  const int bits = bit_width(format().element);
  for (int row = 0; row < rows.size(); ++row) {
    const int own = first_row_ + rows.begin + row;
    for (int column = 0; column < columns.size(); ++column)
      panel.codes[panel.index(row, column)] = get_field(matrix_.row_codes(own), bits, columns.begin + column);
    for (int group = 0; group < panel.groups; ++group) {
      const size_t from = matrix_.group_index(own, format().group_of(columns.begin) + group);
      const size_t to = panel.group_index(row, group);
      panel.scales[to] = matrix_.has_byte_scales() ? decode(format().scale, static_cast<uint8_t*>(matrix_.scales)[from])
                                                   : static_cast<float*>(matrix_.scales)[from];
      if (format().zero_points) panel.zeros[to] = matrix_.zeros[from];
    }
  }
}

}  // namespace nybble
