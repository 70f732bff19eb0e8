#include "backends/cuda/repack.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace nybble::cuda {
namespace {

// The codes of one tile, [row][input].
using Tile = std::array<std::array<uint16_t, kTileInputs>, kStripRows>;

// The four registers of a lane's operand, each with one code in its low half and the next input's in its high half.
using Fragment = std::array<uint32_t, 4>;

// Scaling::kNv has neither zero nor a sign, so the codes take them on.
void fold_scale_signs(const StripRow& row, int first, int count, uint16_t* codes) {
  for (int at = 0; at < count; at += kNvBlock) {
    const float scale = row.panel->scales[row.panel->group_index(row.row, (first + at) / kNvBlock)];
    for (int i = at; !(scale > 0) && i < at + kNvBlock; ++i) codes[i] = scale < 0 ? codes[i] ^ 8 : 0;
  }
}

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
      if (panel->format == kNvfp4) fold_scale_signs(rows[i], first, count, tile[i].data());
    }
  }
}

Fragment fragment_of(const Tile& tile, int lane, int step) {
  Fragment fragment;
  for (int i = 0; i < 4; ++i)
    memcpy(&fragment[i], &tile[lane / 4 * 2 + i % 2][step * 16 + i / 2 * 8 + lane % 4 * 2], 4);
  return fragment;
}

// Pairs of small floats, with the sign and the rest where a bf16 has them.
Fragment as_bf16(Element element, Fragment f) {
  const Minifloat format = minifloat(element);
  const uint32_t signs = 0x00010001U << (format.bits - 1);
  for (uint32_t& pair : f) pair = (pair & signs) << (16 - format.bits) | (pair & ~signs) << (7 - format.mantissa_bits);
  return f;
}

// The inverse of the decoders in device/weight_traits.cuh. `words` are the lane's for the whole tile, and start as
// zeros.
void pack_fragment(const WeightLayout& layout, const Fragment& f, int step, uint32_t* words) {
  const Element element = layout.element;
  if (layout.scaling == Scaling::kFolded) {
    for (int odd = 0; odd < 2; ++odd) words[step / 2 * 2 + odd] |= (f[odd] | f[odd + 2] << 4) << step % 2 * 8;
  } else if (element == Element::kBF16) {
    std::ranges::copy(f, words + 4 * step);
  } else if (element == Element::kInt4) {
    words[step] = f[0] | f[1] << 4 | f[2] << 8 | f[3] << 12;
  } else if (bit_width(element) == 8) {
    const uint32_t to_signed = element == Element::kInt8 ? 0x80808080 : 0;
    words[2 * step] = (f[0] | f[2] << 8) ^ to_signed;
    words[2 * step + 1] = (f[1] | f[3] << 8) ^ to_signed;
  } else {
    constexpr uint32_t kMask = 0x81C081C0;
    const Fragment b = as_bf16(element, f);
    words[step] = (b[0] & kMask) | (b[1] & kMask) >> 3 | (b[2] & kMask) >> 6 | (b[3] & 0x80008000) >> 1 |
                  (b[3] & 0x01000100) << 5 | (b[3] & 0x00C000C0) << 4;
    for (int i = 0; bit_width(element) == 6 && i < 4; ++i) {
      words[4 + step / 2] |= std::rotl(b[i] & extra_bits_mask(element), extra_bits_shift(element, step % 2 * 4 + i));
    }
  }
}

void pack_codes(const WeightLayout& layout, const std::array<StripRow, kStripRows>& rows, uint8_t* strip) {
  const int bits = bit_width(layout.element);
  Tile tile;
  for (int index = 0; index < layout.tiles; ++index) {
    read_tile(layout.element, rows, index * kTileInputs, tile);
    uint8_t* packed = strip + index * tile_bytes(layout.element);
    for (int lane = 0; lane < 32; ++lane) {
      std::array<uint32_t, 16> words{};
      for (int step = 0; step < 4; ++step) pack_fragment(layout, fragment_of(tile, lane, step), step, words.data());
      for (int vector = 0; vector < bits / 4; ++vector)
        memcpy(packed + (vector * 32 + lane) * 16, &words[vector * 4], 16);
      if (bits == 6) memcpy(packed + 32 * 16 + lane * 8, &words[4], 8);
    }
  }
}

// The largest magnitude of a row's scales, or NaN if one is not finite.
float largest_scale(const StripRow& row) {
  const float* scales = &row.panel->scales[row.panel->group_index(row.row, 0)];
  const float largest = std::accumulate(scales, scales + row.panel->groups, 0.0F, larger_magnitude);
  return std::isfinite(largest) ? largest : NAN;
}

// E4M3 scales without subnormals, and with the decoder's missing exponent less what is returned for the row's scale.
float pack_nv_scales(const WeightLayout& layout, const StripRow& row, uint8_t* records) {
  for (int group = 0; group < row.panel->groups; ++group) {
    const float scale = std::abs(row.panel->scales[row.panel->group_index(row.row, group)]);
    const uint32_t bits = encode_bf16(scale * power_of_two(missing_exponent(layout.element) - kNvRowExponent));
    records[group / 4 * layout.record_bytes + group % 4] = (std::max(bits, kNvScaleBase) - kNvScaleBase) >> 4;
  }
  return std::isnan(largest_scale(row)) ? NAN : power_of_two(kNvRowExponent);
}

// The bytes take up the decoder's missing exponent. What would overflow them goes into the row's scale, returned.
float pack_mx_scales(const WeightLayout& layout, const StripRow& row, uint8_t* records) {
  const auto byte_of = [&](int group) {
    return static_cast<int>(encode(Element::kE8M0, row.panel->scales[row.panel->group_index(row.row, group)]));
  };
  int highest = 0;
  for (int group = 0; group < row.panel->groups; ++group) highest = std::max(highest, byte_of(group));
  // A NaN goes into the row's scale. The bytes then count for nothing, and must not keep the layer from folding.
  const bool finite = highest < 255;
  const int least_excess = layout.scaling == Scaling::kFolded ? -126 : 0;
  const int excess = std::max(least_excess, highest + missing_exponent(layout.element) - 254);
  for (int group = 0; group < row.panel->groups; ++group) {
    records[group / 2 * layout.record_bytes + group % 2] =
        finite ? std::max(0, byte_of(group) + missing_exponent(layout.element) - excess) : kLeastFoldedScale;
  }
  // Dummy weights have codes in the padding too, which must not fold into NaN.
  if (layout.scaling == Scaling::kFolded && row.panel->groups % 2 != 0)
    records[row.panel->groups / 2 * layout.record_bytes + 1] = kLeastFoldedScale;
  return finite ? power_of_two(excess) : NAN;
}

// Returns the part of the scales that is applied to the row in fp32: all of a scale for the whole row, and for floats
// the largest, which leaves room for the decoder's missing exponent.
float pack_group_scales(const WeightLayout& layout, const StripRow& row, int index, uint8_t* records) {
  const WeightPanel& panel = *row.panel;
  const bool integer = is_integer(layout.element);
  const bool whole_row = panel.groups == 1;
  float row_scale = integer && !whole_row ? 1 : std::max(largest_scale(row), 0x1p-126F);
  // With its sign, since the 8-bit GEMMs read no records.
  if (whole_row && !std::isnan(row_scale)) row_scale = panel.scales[panel.group_index(row.row, 0)];
  const float missing = integer ? 1 : power_of_two(missing_exponent(layout.element));
  const int groups = groups_in_record(layout.scaling);
  const int width = layout.tiles_per_record * kTileInputs / groups;
  for (int i = 0; i * width < panel.columns; ++i) {
    uint8_t* record = records + i / groups * layout.record_bytes;
    const size_t group = panel.group_index(row.row, panel.format.group_of(i * width));
    const uint16_t scale = encode_bf16((whole_row ? 1 : panel.scales[group] / row_scale) * missing);
    memcpy(record + (i % groups * kStripRows + index) * sizeof scale, &scale, sizeof scale);
    const int bit = i % groups * bit_width(layout.element);
    if (layout.zero_points)
      record[zeros_at(layout.scaling) + bit / 8 * kStripRows + index] |= panel.zeros[group] << bit % 8;
  }
  return row_scale;
}

}  // namespace

void pack_strip(const WeightLayout& layout, const std::array<StripRow, kStripRows>& rows, uint8_t* strip) {
  pack_codes(layout, rows, strip);
  uint8_t* records = strip + layout.records_at;
  std::fill(records, strip + layout.strip_bytes, 0);
  for (int i = 0; i < kStripRows && rows[i].panel != nullptr; ++i) {
    RowTerms terms = rows[i].terms;
    if (layout.scaling == Scaling::kMx || layout.scaling == Scaling::kFolded) {
      terms.scale *= pack_mx_scales(layout, rows[i], records + 2 * i);
    } else if (layout.scaling == Scaling::kNv) {
      terms.scale *= pack_nv_scales(layout, rows[i], records + 4 * i);
    } else if (layout.scaling != Scaling::kNone) {
      terms.scale *= pack_group_scales(layout, rows[i], i, records);
    } else if (rows[i].panel->groups == 1) {
      terms.scale *= rows[i].panel->scales[rows[i].row];
    }
    // The decoders read these as numbers.
    if (rows[i].panel->has_non_finite_code(rows[i].row)) terms.scale = NAN;
    memcpy(strip + layout.terms_at + i * sizeof terms, &terms, sizeof terms);
  }
}

bool folds_exactly(const WeightLayout& layout, const uint8_t* strip) {
  for (int block = 0; block < 2 * kStripRows * layout.tiles; ++block) {
    if (strip[layout.records_at + block] >= kLeastFoldedScale) continue;
    const int row = block / 2 % kStripRows;
    const uint8_t* tile = strip + block / (2 * kStripRows) * tile_bytes(layout.element);
    for (int lane = row / 2 * 4; lane < row / 2 * 4 + 4; ++lane) {
      uint32_t nibbles = 0;
      memcpy(&nibbles, tile + 16 * lane + 4 * (block % 2 * 2 + row % 2), sizeof nibbles);
      if ((nibbles & 0x77777777) != 0) return false;
    }
  }
  return true;
}

}  // namespace nybble::cuda
