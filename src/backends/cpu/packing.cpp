#include "backends/cpu/packing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace nybble::cpu {
namespace {

// Rows are packed in pieces of so many inputs, so that the piece of a panel being filled stays in the L1 cache.
constexpr int kPieceInputs = 256;
using Piece = std::array<uint8_t, kPieceInputs * sizeof(float)>;

template <Element kElement>
void encode_halves(const float* __restrict values, int count, uint8_t* __restrict bytes) {
  for (int i = 0; i < count; ++i) {
    // Each value came from this type, so dropping bits rounds nothing.
    const uint16_t code = kElement == Element::kBF16 ? float_bits(values[i]) >> 16 : encode(kElement, values[i]);
    std::memcpy(bytes + 2 * i, &code, 2);
  }
}

// Joins 4-bit codes into units, in place.
void join_nibbles(uint8_t* bytes, int count) {
  for (int unit = 0; unit < count / 8; ++unit) {
    std::array<uint32_t, 2> halves{};
    std::memcpy(halves.data(), bytes + 8 * unit, 8);
    const uint32_t joined = halves[0] | halves[1] << 4;
    std::memcpy(bytes + 4 * unit, &joined, 4);
  }
}

// The units of some inputs of a row, back to back.
void encode_piece(const WeightPanel& source, int row, Range inputs, Piece& piece) {
  const Element element = source.format.element;
  const int present = std::min(inputs.end, source.columns) - inputs.begin;
  const size_t first = source.index(row, inputs.begin);
  if (present < inputs.size()) piece.fill(0);
  if (element == Element::kF32) {
    std::memcpy(piece.data(), &source.values[first], sizeof(float) * present);
  } else if (element == Element::kBF16) {
    encode_halves<Element::kBF16>(&source.values[first], present, piece.data());
  } else if (element == Element::kF16) {
    encode_halves<Element::kF16>(&source.values[first], present, piece.data());
  } else {
    std::memcpy(piece.data(), &source.codes[first], present);
    if (bit_width(element) == 4) join_nibbles(piece.data(), inputs.size());
  }
}

// Spreads a row's piece over the groups that it touches. `lane` is that row's unit in a panel with no headers.
template <int kUnitBytes>
void scatter_piece(const PanelLayout& layout, const uint8_t* piece, Range inputs, uint8_t* lane) {
  const int bits = bit_width(layout.format.element);
  const size_t stride = layout.rows * kUnitBytes;
  for (int input = inputs.begin, group = input / layout.group; input < inputs.end; ++group) {
    const int end = std::min(inputs.end, (group + 1) * layout.group);
    uint8_t* unit = lane + size_t{1} * (group + 1) * layout.header_bytes + size_t{1} * input * layout.input_bytes;
    for (const uint8_t* last = piece + (end - input) * bits / 8; piece < last; piece += kUnitBytes, unit += stride) {
      std::memcpy(unit, piece, kUnitBytes);
    }
    input = end;
  }
}

bool holds_e4m3_nan(const WeightPanel& source, int row) {
  uint8_t largest = 0;
  const uint8_t* codes = &source.codes[source.index(row, 0)];
  for (int i = 0; i < source.columns; ++i) largest = std::max<uint8_t>(largest, codes[i] & 0x7F);
  return largest == 0x7F;
}

void pack_headers(const PanelLayout& layout, const WeightPanel& source, int row, int place, uint8_t* panel) {
  const WeightFormat& format = layout.format;
  const int scale_bytes = bit_width(format.scale) / 8;
  // The kernel reads E4M3's NaN as a number, so the scales carry it instead.
  const bool poisoned = format.element == Element::kE4M3 && holds_e4m3_nan(source, row);
  for (int group = 0; group < source.groups; ++group) {
    uint8_t* header = panel + group * layout.group_bytes;
    const size_t index = source.group_index(row, group);
    const uint32_t code =
        encode(format.scale, poisoned ? std::numeric_limits<float>::quiet_NaN() : source.scales[index]);
    for (int byte = 0; byte < scale_bytes; ++byte) header[place * scale_bytes + byte] = code >> (8 * byte);
    if (format.zero_points) header[layout.zeros_at + place] = source.zeros[index];
  }
}

}  // namespace

PanelLayout::PanelLayout(const LinearProblem& problem, int lanes)
    : format(problem.scheme.weights),
      rows(kPanelVectors * lanes),
      columns(problem.epilogue == Epilogue::kGated ? rows / 2 : rows),
      output_columns(problem.output_columns()),
      panels(ceil_div(output_columns, columns)),
      inputs(round_up(problem.inputs, kBlockInputs)),
      group(format.has_scales() && format.group != 0 ? std::min(format.group, inputs) : inputs),
      zeros_at(format.has_scales() ? rows * bit_width(format.scale) / 8 : 0),
      header_bytes(zeros_at + (format.zero_points ? rows : 0)),
      input_bytes(rows * bit_width(format.element) / 8),
      group_bytes(header_bytes + size_t{1} * group * input_bytes),
      panel_bytes(size_t{1} * ceil_div(inputs, group) * header_bytes + size_t{1} * inputs * input_bytes) {}

int PanelLayout::slot(int row) const {
  const int column = row % output_columns;
  return column / columns * rows + row / output_columns * columns + column % columns;
}

void pack_weights(const LinearLayer& layer, const PanelLayout& layout, int unit_bytes, ThreadPool& pool,
                  uint8_t* packed) {
  const auto scatter = unit_bytes == 1 ? scatter_piece<1> : unit_bytes == 2 ? scatter_piece<2> : scatter_piece<4>;
  layer.for_each_panel(pool, [&](int first_row, const WeightPanel& source) {
    std::vector<uint8_t*> lanes(source.rows);
    for (int row = 0; row < source.rows; ++row) {
      const int slot = layout.slot(first_row + row);
      uint8_t* panel = packed + slot / layout.rows * layout.panel_bytes;
      lanes[row] = panel + slot % layout.rows * unit_bytes;
      if (layout.format.has_scales()) pack_headers(layout, source, row, slot % layout.rows, panel);
    }
    Piece piece;
    for (int first = 0; first < layout.inputs; first += kPieceInputs) {
      const Range inputs = {first, std::min(layout.inputs, first + kPieceInputs)};
      for (int row = 0; row < source.rows; ++row) {
        encode_piece(source, row, inputs, piece);
        scatter(layout, piece.data(), inputs, lanes[row]);
      }
    }
  });
}

void unpack_row(const PanelLayout& layout, int unit_bytes, const uint8_t* packed, int row, int inputs, float* values) {
  const Element element = layout.format.element;
  if (layout.format.has_scales()) fail("cannot look up embeddings in {} weights", to_string(layout.format));
  const int slot = layout.slot(row);
  const int code_bytes = bit_width(element) / 8;
  const uint8_t* unit = packed + slot / layout.rows * layout.panel_bytes + slot % layout.rows * unit_bytes;
  for (int input = 0; input < inputs; unit += layout.rows * unit_bytes) {
    for (int at = 0; at < unit_bytes && input < inputs; at += code_bytes) {
      uint32_t code = 0;
      for (int byte = 0; byte < code_bytes; ++byte) code |= uint32_t{unit[at + byte]} << (8 * byte);
      values[input++] = decode(element, code);
    }
  }
}

}  // namespace nybble::cpu
