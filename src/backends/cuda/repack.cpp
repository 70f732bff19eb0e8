#include "backends/cuda/repack.h"

#include <algorithm>

namespace nybble::cuda {
namespace {

// The codes of one tile, [row][input].
using Tile = std::array<std::array<uint16_t, kTileInputs>, kStripRows>;

// The four registers of a lane's operand, each with one code in its low half and the next input's in its high half.
using Fragment = std::array<uint32_t, 4>;

void read_tile(Element element, const std::array<StripRow, kStripRows>& rows, int first, Tile& tile) {
  for (int i = 0; i < kStripRows; ++i) {
    const WeightPanel* panel = rows[i].panel;
    const int count = panel == nullptr ? 0 : std::min(kTileInputs, panel->columns - first);
    std::fill(tile[i].begin() + count, tile[i].end(), 0);
    if (count == 0) continue;
    const size_t at = panel->index(rows[i].row, first);
    if (element == Element::kBF16) {
      std::transform(&panel->values[at], &panel->values[at] + count, tile[i].begin(),
                     [](float value) { return encode_bf16(value); });
    } else {
      std::copy_n(&panel->codes[at], count, tile[i].begin());
    }
  }
}

Fragment fragment_of(const Tile& tile, int lane, int step) {
  Fragment fragment;
  for (int i = 0; i < 4; ++i)
    memcpy(&fragment[i], &tile[lane / 4 * 2 + i % 2][step * 16 + i / 2 * 8 + lane % 4 * 2], 4);
  return fragment;
}

// The inverse of the decoders in device/weight_traits.cuh.
void pack_fragment(Element element, const Fragment& f, uint32_t* words) {
  constexpr uint32_t kHalves = 0x00010001;
  if (element == Element::kBF16) {
    std::ranges::copy(f, words);
  } else if (element == Element::kInt4) {
    words[0] = f[0] | f[1] << 4 | f[2] << 8 | f[3] << 12;
  } else if (element == Element::kE2M1) {
    const auto as_bf16 = [&](int i) { return (f[i] & 8 * kHalves) << 12 | (f[i] & 7 * kHalves) << 6; };
    words[0] =
        as_bf16(0) | as_bf16(1) >> 3 | as_bf16(2) >> 6 | (f[3] & 12 * kHalves) << 11 | (f[3] & 3 * kHalves) << 10;
  } else {
    const uint32_t to_signed = element == Element::kInt8 ? 0x80808080 : 0;
    words[0] = (f[0] | f[1] << 8) ^ to_signed;
    words[1] = (f[2] | f[3] << 8) ^ to_signed;
  }
}

void pack_codes(const WeightLayout& layout, const std::array<StripRow, kStripRows>& rows, uint8_t* strip) {
  const int step_words = bit_width(layout.element) / 4;
  Tile tile;
  std::array<uint32_t, 16> words;
  for (int index = 0; index < layout.tiles; ++index) {
    read_tile(layout.element, rows, index * kTileInputs, tile);
    uint8_t* packed = strip + index * tile_bytes(layout.element);
    for (int lane = 0; lane < 32; ++lane) {
      for (int step = 0; step < 4; ++step)
        pack_fragment(layout.element, fragment_of(tile, lane, step), &words[step * step_words]);
      for (int vector = 0; vector < step_words; ++vector)
        memcpy(packed + (vector * 32 + lane) * 16, &words[vector * 4], 16);
    }
  }
}

// The bytes take up the decoder's missing exponent. What would overflow them goes into the row's scale, returned.
float pack_mx_scales(const WeightLayout& layout, const StripRow& row, uint8_t* records) {
  const auto byte_of = [&](int group) {
    return static_cast<int>(encode(Element::kE8M0, row.panel->scales[row.panel->group_index(row.row, group)]));
  };
  int highest = 0;
  for (int group = 0; group < row.panel->groups; ++group) highest = std::max(highest, byte_of(group));
  if (highest == 255) return decode_e8m0(255);
  const int excess = std::max(0, highest + missing_exponent(layout.element) - 254);
  for (int group = 0; group < row.panel->groups; ++group) {
    records[group / 2 * layout.record_bytes + group % 2] =
        std::max(0, byte_of(group) + missing_exponent(layout.element) - excess);
  }
  return power_of_two(excess);
}

// A scale for the whole row is returned instead, to be applied in fp32.
float pack_group_scales(const WeightLayout& layout, const StripRow& row, int index, uint8_t* records) {
  const WeightPanel& panel = *row.panel;
  const int groups = groups_in_record(layout.scaling);
  const int width = layout.tiles_per_record * kTileInputs / groups;
  for (int i = 0; i * width < panel.columns; ++i) {
    uint8_t* record = records + i / groups * layout.record_bytes;
    const size_t group = panel.group_index(row.row, panel.format.group_of(i * width));
    const uint16_t scale = encode_bf16(panel.groups == 1 ? 1 : panel.scales[group]);
    memcpy(record + (i % groups * kStripRows + index) * sizeof scale, &scale, sizeof scale);
    const int bit = i % groups * bit_width(layout.element);
    if (layout.zero_points)
      record[zeros_at(layout.scaling) + bit / 8 * kStripRows + index] |= panel.zeros[group] << bit % 8;
  }
  return panel.groups == 1 ? panel.scales[row.row] : 1;
}

}  // namespace

void pack_strip(const WeightLayout& layout, const std::array<StripRow, kStripRows>& rows, uint8_t* strip) {
  pack_codes(layout, rows, strip);
  uint8_t* records = strip + layout.records_at;
  std::fill(records, strip + layout.strip_bytes, 0);
  for (int i = 0; i < kStripRows && rows[i].panel != nullptr; ++i) {
    RowTerms terms{1, rows[i].bias};
    if (layout.scaling == Scaling::kMx) {
      terms.scale = pack_mx_scales(layout, rows[i], records + 2 * i);
    } else if (layout.scaling != Scaling::kNone) {
      terms.scale = pack_group_scales(layout, rows[i], i, records);
    } else if (rows[i].panel->groups == 1) {
      terms.scale = rows[i].panel->scales[rows[i].row];
    }
    memcpy(strip + layout.terms_at + i * sizeof terms, &terms, sizeof terms);
  }
}

}  // namespace nybble::cuda
