// Repacks a WeightSource into the panels that packing.h describes, once, at load.

#include "backends/cpu/packing.h"

#include <algorithm>
#include <array>
#include <atomic>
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

// The same for 6-bit codes.
template <typename Unit>
void join_sixes(uint8_t* bytes, int count) {
  constexpr auto kLowBits = static_cast<Unit>(0x03030303);
  std::array<Unit, 4> units{};
  for (int at = 0; at < count / sizeof units; ++at) {
    std::memcpy(units.data(), bytes + at * sizeof units, sizeof units);
    for (int i = 0; i < 3; ++i) units[i] |= (units[3] >> (2 * i) & kLowBits) << 6;
    std::memcpy(bytes + at * 3 * sizeof(Unit), units.data(), 3 * sizeof(Unit));
  }
}

// The units of some inputs of a row, back to back.
void encode_piece(const WeightPanel& source, int row, Range inputs, int unit_bytes, Piece& piece) {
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
    if (bit_width(element) == 6)
      (unit_bytes == 2 ? join_sixes<uint16_t> : join_sixes<uint32_t>)(piece.data(), inputs.size());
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

// The kernels may read a NaN of 16 bits or fewer as a number, so the row's scale carries it instead.
bool holds_non_finite(const WeightPanel& source, int row) {
  const bool halves = source.format.element == Element::kF16;
  const float* values =
      halves ? &source.values[source.index(row, 0)] : source.scales.data() + source.group_index(row, 0);
  uint32_t largest = 0;
  for (int i = 0; i < (halves ? source.columns : source.groups); ++i)
    largest = std::max(largest, float_bits(values[i]) << 1);
  return !std::isfinite(bits_float(largest >> 1)) || source.has_non_finite_code(row);
}

void pack_headers(const PanelLayout& layout, const WeightPanel& source, int row, int place, uint8_t* panel) {
  const WeightFormat& format = layout.format;
  const int scale_bytes = place % layout.scale_rows == 0 ? bit_width(format.scale) / 8 : 0;
  for (int group = 0; group < source.groups; ++group) {
    uint8_t* header = panel + group * layout.group_bytes;
    const size_t index = source.group_index(row, group);
    const uint32_t code = encode(format.scale, source.scales[index]);
    for (int byte = 0; byte < scale_bytes; ++byte)
      header[place / layout.scale_rows * scale_bytes + byte] = code >> (8 * byte);
    if (!format.zero_points) continue;
    // Another thread may have the row of the other nibble.
    const int lanes = layout.rows / kPanelVectors;
    const int bit = place / lanes * bit_width(format.element);
    std::atomic_ref(header[layout.zeros_at + bit / 8 * lanes + place % lanes])
        .fetch_or(source.zeros[index] << bit % 8, std::memory_order_relaxed);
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
      scale_rows(format.has_blocks() && format.shared_rows % kBlockedPartRows == 0 && format.scale == Element::kF32
                     ? lanes
                     : 1),
      zeros_at(format.has_scales() ? rows / scale_rows * bit_width(format.scale) / 8 : 0),
      header_bytes(zeros_at + (format.zero_points ? rows * bit_width(format.element) / 8 : 0)),
      input_bytes(rows * bit_width(format.element) / 8),
      group_bytes(header_bytes + size_t{1} * group * input_bytes),
      panel_bytes(size_t{1} * ceil_div(inputs, group) * header_bytes + size_t{1} * inputs * input_bytes) {}

int PanelLayout::slot(int row) const {
  const int column = row % output_columns;
  return column / columns * rows + row / output_columns * columns + column % columns;
}

RowTerms pack_weights(const LinearLayer& layer, const PanelLayout& layout, int unit_bytes, ThreadPool& pool,
                      uint8_t* packed) {
  const auto scatter = unit_bytes == 1 ? scatter_piece<1> : unit_bytes == 2 ? scatter_piece<2> : scatter_piece<4>;
  const std::vector<float> bias = layer.bias();
  const std::vector<float> outer_scales = layer.outer_scales();
  RowTerms terms{std::vector<float>(layout.panels * layout.rows, 1), std::vector<float>(layout.panels * layout.rows)};
  layer.for_each_panel(pool, [&](int first_row, const WeightPanel& source) {
    std::vector<uint8_t*> lanes(source.rows);
    for (int row = 0; row < source.rows; ++row) {
      const int slot = layout.slot(first_row + row);
      uint8_t* panel = packed + slot / layout.rows * layout.panel_bytes;
      lanes[row] = panel + slot % layout.rows * unit_bytes;
      terms.scales[slot] =
          holds_non_finite(source, row) ? std::numeric_limits<float>::quiet_NaN() : outer_scales[first_row + row];
      terms.bias[slot] = bias[first_row + row];
      if (layout.format.has_scales()) pack_headers(layout, source, row, slot % layout.rows, panel);
    }
    Piece piece;
    for (int first = 0; first < layout.inputs; first += kPieceInputs) {
      const Range inputs = {first, std::min(layout.inputs, first + kPieceInputs)};
      for (int row = 0; row < source.rows; ++row) {
        encode_piece(source, row, inputs, unit_bytes, piece);
        scatter(layout, piece.data(), inputs, lanes[row]);
      }
    }
  });
  const bool neutral =
      std::ranges::count(terms.scales, 1.0F) + std::ranges::count(terms.bias, 0.0F) == 2 * std::ssize(terms.bias);
  return neutral ? RowTerms{} : terms;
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
