#include "formats/random_weights.h"

#include <algorithm>
#include <array>

namespace nybble {
namespace {

// The code that each random byte stands for, and the deviation of their values.
struct CodeTable {
  explicit CodeTable(Element element) {
    const int codes = 1 << std::min(8, bit_width(element));
    for (int byte = 0; byte < 256; ++byte) {
      int code = byte % codes;
      float value = (static_cast<float>(byte) - 127.5F) / 128;
      if (is_integer(element)) {
        value = static_cast<float>(code - middle_code(element));
      } else if (!is_wide_float(element)) {
        if (!std::isfinite(decode(element, code))) code -= 16;
        value = decode(element, code);
      }
      code_of[byte] = code;
      value_of[byte] = value;
      deviation += value * value / 256;
    }
    deviation = std::sqrt(deviation);
  }

  std::array<uint8_t, 256> code_of{};
  std::array<float, 256> value_of{};
  float deviation = 0;
};

template <typename T>
void draw(uint64_t key, Range columns, const std::array<T, 256>& table, T* out) {
  for (int column = columns.begin; column < columns.end;) {
    uint64_t bytes = random_bits(key, column / 8) >> (column % 8 * 8);
    for (const int end = std::min(columns.end, column / 8 * 8 + 8); column < end; ++column, bytes >>= 8) {
      *out++ = table[bytes & 0xFF];
    }
  }
}

}  // namespace

float RandomWeights::outer_scale() const {
  return format().has_outer_scale() ? 0.004F + 0.001F * static_cast<float>(key_ % 4) : 1;
}

void RandomWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  const WeightFormat& f = format();
  panel.reshape(f, rows.size(), columns.size());
  CodeTable table(f.element);
  const float typical_scale = 1 / (outer_scale() * table.deviation * std::sqrt(static_cast<float>(this->columns())));
  for (float& value : table.value_of) {
    if (!f.has_scales()) value = decode(f.element, encode(f.element, value * typical_scale));
  }
  for (int row = 0; row < rows.size(); ++row) {
    const uint64_t row_key = random_bits(key_, rows.begin + row);
    if (!f.has_scales()) {
      draw(row_key, columns, table.value_of, panel.values.data() + panel.index(row, 0));
      continue;
    }
    draw(row_key, columns, table.code_of, panel.codes.data() + panel.index(row, 0));
    for (int group = 0; group < panel.groups; ++group) {
      const uint64_t bits =
          random_bits(~random_bits(key_, f.band_of(rows.begin + row)), f.group_of(columns.begin) + group);
      const float spread = 0.5F + static_cast<float>(bits & 0xFFFF) / 0x10000;
      panel.scales[panel.group_index(row, group)] = decode(f.scale, encode(f.scale, typical_scale * spread));
      if (f.zero_points) panel.zeros[panel.group_index(row, group)] += static_cast<int>((bits >> 16) % 6) - 3;
    }
  }
}

}  // namespace nybble
