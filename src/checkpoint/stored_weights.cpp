#include "checkpoint/stored_weights.h"

#include <algorithm>
#include <array>

namespace nybble {
namespace {

size_t line_bytes(const Tensor& tensor) { return tensor.bytes.size() / tensor.shape[0]; }

// Pages of the file that stayed mapped would count against the process beside their repacked copy.
void evict_lines(const Tensor& tensor, Range lines) {
  MappedFile::evict(tensor.bytes.subspan(lines.begin * line_bytes(tensor), lines.size() * line_bytes(tensor)));
}

template <Element kElement, typename Code>
void decode_all(const uint8_t* bytes, size_t count, float* values) {
  for (size_t i = 0; i < count; ++i) {
    Code code = 0;
    memcpy(&code, bytes + i * sizeof code, sizeof code);
    values[i] = decode(kElement, code);
  }
}

void unpack_line(const FieldView& view, int bits, int line, Range fields, uint8_t* __restrict out) {
  const uint8_t* bytes = view.tensor.bytes.data() + line * line_bytes(view.tensor);
  const auto field = [&](int index) {
    if (view.awq_order) index = index / 8 * 8 + index % 2 * 4 + index % 8 / 2;
    const size_t bit = static_cast<size_t>(index) * bits;
    const int spill = bit % 8 + bits > 8 ? bytes[bit / 8 + 1] << 8 : 0;
    return static_cast<uint8_t>(((bytes[bit / 8] | spill) >> (bit % 8)) & ((1 << bits) - 1));
  };
  int done = 0;
  if (bits == 4 && fields.begin % 8 == 0) {
    const uint8_t* words = bytes + fields.begin / 2;
    done = fields.size() / 8 * 8;
    for (int i = 0; !view.awq_order && i < done / 2; ++i) {
      out[2 * i] = words[i] & 15;
      out[2 * i + 1] = words[i] >> 4;
    }
    for (int i = 0; view.awq_order && i < done / 8; ++i) {
      for (int j = 0; j < 8; ++j) out[8 * i + j] = (words[4 * i + j % 2 * 2 + j / 4] >> (j / 2 % 2 * 4)) & 15;
    }
  }
  for (; done < fields.size(); ++done) out[done] = field(fields.begin + done);
}

// Fills a row-major [rows, columns] array from lines that run either way. `read_line(line, range, out)` reads one.
template <typename T, typename ReadLine>
void read_block(Major major, Range rows, Range columns, T* out, ReadLine read_line) {
  const size_t width = columns.size();
  if (major == Major::kOutputs) {
    for (int row = 0; row < rows.size(); ++row) read_line(rows.begin + row, columns, out + row * width);
    return;
  }
  constexpr int kTile = 64;  // transposed a tile at a time, inside the first-level cache
  std::array<std::array<T, kTile>, kTile> tile;
  for (int top = 0; top < rows.size(); top += kTile) {
    const Range band = {rows.begin + top, std::min(rows.end, rows.begin + top + kTile)};
    for (int left = 0; left < columns.size(); left += kTile) {
      const int count = std::min(kTile, columns.size() - left);
      for (int i = 0; i < count; ++i) read_line(columns.begin + left + i, band, tile[i].data());
      for (int row = 0; row < band.size(); ++row) {
        for (int i = 0; i < count; ++i) out[(top + row) * width + left + i] = tile[i][row];
      }
    }
  }
}

void read_fields(const FieldView& view, int bits, Range rows, Range columns, uint8_t* out) {
  read_block(view.major, rows, columns, out,
             [&](int line, Range fields, uint8_t* to) { unpack_line(view, bits, line, fields, to); });
}

}  // namespace

void read_floats(const Tensor& tensor, Element element, size_t first, size_t count, float* values) {
  const uint8_t* bytes = tensor.bytes.data() + first * bit_width(element) / 8;
  if (element == Element::kF32) return decode_all<Element::kF32, uint32_t>(bytes, count, values);
  if (element == Element::kF16) return decode_all<Element::kF16, uint16_t>(bytes, count, values);
  if (element == Element::kBF16) return decode_all<Element::kBF16, uint16_t>(bytes, count, values);
  std::transform(bytes, bytes + count, values, [&](uint8_t code) { return decode(element, code); });
}

FloatWeights::FloatWeights(Tensor tensor)
    : WeightSource({tensor.wide_float().value()}, static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1])),
      tensor_(std::move(tensor)) {}

void FloatWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  read_block(Major::kOutputs, rows, columns, panel.values.data(), [&](int line, Range range, float* to) {
    read_floats(tensor_, format().element, line * tensor_.shape[1] + range.begin, range.size(), to);
  });
  evict_lines(tensor_, rows);
}

PackedWeights::PackedWeights(const WeightFormat& format, int rows, int columns, FieldView codes, ScaleView scales,
                             std::optional<FieldView> zeros)
    : WeightSource(format, rows, columns),
      codes_(std::move(codes)),
      scales_(std::move(scales)),
      zeros_(std::move(zeros)) {}

PackedWeights::~PackedWeights() {
  MappedFile::evict(codes_.tensor.bytes);
  MappedFile::evict(scales_.tensor.bytes);
  if (zeros_) MappedFile::evict(zeros_->tensor.bytes);
}

void PackedWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  const int bits = bit_width(format().element);
  const int first_group = format().group_of(columns.begin);
  const Range groups = {first_group, first_group + panel.groups};
  read_fields(codes_, bits, rows, columns, panel.codes.data());
  read_block(scales_.major, rows, groups, panel.scales.data(), [&](int line, Range range, float* to) {
    read_floats(scales_.tensor, format().scale, line * scales_.tensor.shape[1] + range.begin, range.size(), to);
  });
  if (zeros_) read_fields(*zeros_, bits, rows, groups, panel.zeros.data());
  if (codes_.major == Major::kOutputs) evict_lines(codes_.tensor, rows);
}

}  // namespace nybble
