#include "formats/plain_weights.h"

namespace nybble {

PlainLayout::PlainLayout(const WeightFormat& format, int columns) : format_(format) {
  const int groups = format.has_scales() ? format.groups(columns) : 0;
  scales_at_ = field_bytes(columns, format.element);
  zeros_at_ = scales_at_ + field_bytes(groups, format.scale);
  row_bytes_ = zeros_at_ + field_bytes(format.zero_points ? groups : 0, format.element);
}

void PlainLayout::pack(const WeightPanel& panel, int row, uint8_t* packed) const {
  const Element element = format_.element;
  const size_t first = panel.index(row, 0);
  if (!format_.has_scales()) {
    put_fields(packed, element, panel.columns, [&](int i) { return encode(element, panel.values[first + i]); });
    return;
  }
  const size_t first_group = panel.group_index(row, 0);
  put_fields(packed, element, panel.columns, [&](int i) { return panel.codes[first + i]; });
  put_fields(packed + scales_at_, format_.scale, panel.groups,
             [&](int i) { return encode(format_.scale, panel.scales[first_group + i]); });
  if (format_.zero_points) {
    put_fields(packed + zeros_at_, element, panel.groups, [&](int i) { return panel.zeros[first_group + i]; });
  }
}

}  // namespace nybble
