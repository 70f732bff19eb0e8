#include "checkpoint/stored_weights.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace nybble {
namespace {

size_t line_bytes(const Tensor& tensor) { return tensor.bytes.size() / tensor.shape[0]; }

std::span<const uint8_t> bytes_of(const Tensor& tensor, Range lines) {
  return tensor.bytes.subspan(lines.begin * line_bytes(tensor), lines.size() * line_bytes(tensor));
}

// Pages of the file that stayed mapped would count against the process beside their repacked copy.
void evict_lines(const Tensor& tensor, Range lines) { MappedFile::evict(bytes_of(tensor, lines)); }

bool lines_are_rows(const Packing& packing) { return packing.major == Major::kOutputs && !packing.runs_down; }

template <Element kElement, typename Code>
void decode_all(const uint8_t* bytes, size_t count, float* values) {
  for (size_t i = 0; i < count; ++i) {
    Code code = 0;
    memcpy(&code, bytes + i * sizeof code, sizeof code);
    values[i] = decode(kElement, code);
  }
}

template <typename T>
void convert_all(const Tensor& tensor, size_t first, std::span<float> values) {
  const uint8_t* bytes = tensor.bytes.data() + first * sizeof(T);
  for (size_t i = 0; i < values.size(); ++i) {
    T value{};
    memcpy(&value, bytes + i * sizeof value, sizeof value);
    values[i] = static_cast<float>(value);
  }
}

void unpack_line(const uint8_t* bytes, bool awq_order, int bits, Range fields, uint8_t* __restrict out) {
  if (bits == 8) {
    std::copy_n(bytes + fields.begin, fields.size(), out);
    return;
  }
  const auto field = [&](int index) {
    if (awq_order) index = index / 8 * 8 + index % 2 * 4 + index % 8 / 2;
    const size_t bit = static_cast<size_t>(index) * bits;
    const int spill = bit % 8 + bits > 8 ? bytes[bit / 8 + 1] << 8 : 0;
    return static_cast<uint8_t>(((bytes[bit / 8] | spill) >> (bit % 8)) & ((1 << bits) - 1));
  };
  int done = 0;
  if (bits == 4 && fields.begin % 8 == 0) {
    const uint8_t* words = bytes + fields.begin / 2;
    done = fields.size() / 8 * 8;
    for (int i = 0; !awq_order && i < done / 2; ++i) {
      out[2 * i] = words[i] & 15;
      out[2 * i + 1] = words[i] >> 4;
    }
    for (int i = 0; awq_order && i < done / 8; ++i) {
      for (int j = 0; j < 8; ++j) out[8 * i + j] = (words[4 * i + j % 2 * 2 + j / 4] >> (j / 2 % 2 * 4)) & 15;
    }
  }
  for (; bits == 6 && fields.begin % 4 == 0 && done + 4 <= fields.size(); done += 4) {
    const uint8_t* three = bytes + (fields.begin + done) / 4 * 3;
    const uint32_t word = three[0] | three[1] << 8 | three[2] << 16;
    for (int i = 0; i < 4; ++i) out[done + i] = word >> (6 * i) & 63;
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

void read_fields(const FieldView& view, Element element, Range rows, Range columns, uint8_t* out) {
  const Packing& packing = view.packing;
  const int bits = packing.whole_bytes ? 8 : bit_width(element);
  const Range lines = packing.major == Major::kOutputs ? rows : columns;
  const Range fields = packing.major == Major::kOutputs ? columns : rows;
  size_t stride = line_bytes(view.tensor);
  const uint8_t* first_line = view.tensor.bytes.data();
  int skipped = 0;
  // Words that lie apart, or that need a correction, are first gathered into lines of their own.
  std::vector<uint32_t> gathered;
  if (packing.runs_down || packing.word_offset != 0) {
    const Range words = {fields.begin * bits / 32, ceil_div(fields.end * bits, 32)};
    gathered.resize(size_t{1} * lines.size() * words.size());
    read_block(packing.runs_down ? Major::kInputs : Major::kOutputs, lines, words, gathered.data(),
               [&](int line, Range range, uint32_t* to) {
                 std::copy_n(first_line + line * stride + 4 * range.begin, 4 * range.size(),
                             reinterpret_cast<uint8_t*>(to));
               });
    for (uint32_t& word : gathered) word += packing.word_offset;
    first_line = reinterpret_cast<const uint8_t*>(gathered.data());
    stride = 4 * words.size();
    skipped = words.begin * 32 / bits;
  } else {
    first_line += lines.begin * stride;
  }
  read_block(packing.major, rows, columns, out, [&](int line, Range range, uint8_t* to) {
    unpack_line(first_line + (line - lines.begin) * stride, packing.awq_order, bits,
                {range.begin - skipped, range.end - skipped}, to);
  });
  if (!packing.is_signed) return;
  const uint8_t middle = middle_code(element);
  for (uint8_t& code : std::span(out, size_t{1} * rows.size() * columns.size()))
    code = (code & (2 * middle - 1)) ^ middle;
}

// Turns the first lines of `values`, one a band, into one a row.
template <typename T>
void spread_bands(const WeightFormat& format, Range rows, int groups, std::vector<T>& values) {
  for (int row = rows.size() - 1; format.shared_rows != 1 && row > 0; --row) {
    const size_t band = format.band_of(rows.begin + row) - format.band_of(rows.begin);
    memmove(values.data() + size_t{1} * row * groups, values.data() + band * groups, sizeof(T) * groups);
  }
}

}  // namespace

void read_floats(const Tensor& tensor, Element element, size_t first, size_t count, float* values) {
  const uint8_t* bytes = tensor.bytes.data() + first * bit_width(element) / 8;
  if (element == Element::kF32) return decode_all<Element::kF32, uint32_t>(bytes, count, values);
  if (element == Element::kF16) return decode_all<Element::kF16, uint16_t>(bytes, count, values);
  if (element == Element::kBF16) return decode_all<Element::kBF16, uint16_t>(bytes, count, values);
  std::transform(bytes, bytes + count, values, [&](uint8_t code) { return decode(element, code); });
}

void read_numbers(const Tensor& tensor, size_t first, std::span<float> values) {
  if (tensor.dtype == "F64") return convert_all<double>(tensor, first, values);
  if (tensor.dtype == "I64") return convert_all<int64_t>(tensor, first, values);
  if (tensor.dtype == "I32") return convert_all<int32_t>(tensor, first, values);
  if (tensor.dtype == "I8") return convert_all<int8_t>(tensor, first, values);
  if (tensor.dtype != "U8" && tensor.dtype != "BOOL") {
    return read_floats(tensor, tensor.wide_float().value_or(Element::kE4M3), first, values.size(), values.data());
  }
  convert_all<uint8_t>(tensor, first, values);
  if (tensor.dtype == "BOOL") std::ranges::replace(values, 0.0F, -1.0F);
}

std::vector<float> read_numbers(const Tensor& tensor) {
  std::vector<float> values(tensor.bytes.size() * 8 / dtype_bits(tensor.dtype));
  tensor.fetch(tensor.bytes);
  read_numbers(tensor, 0, values);
  MappedFile::evict(tensor.bytes);
  return values;
}

FloatWeights::FloatWeights(Tensor tensor)
    : WeightSource({tensor.wide_float().value()}, static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1])),
      tensor_(std::move(tensor)) {}

void FloatWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  const bool transposed = tensor_.transposed;
  if (transposed) fetcher_.fetch_inputs(tensor_, this->columns(), columns);
  if (!transposed) Fetcher::fetch_rows(tensor_, {rows, this->rows()}, {columns, this->columns()});
  read_block(transposed ? Major::kInputs : Major::kOutputs, rows, columns, panel.values.data(),
             [&](int line, Range range, float* to) {
               read_floats(tensor_, format().element, line * tensor_.shape[transposed ? 0 : 1] + range.begin,
                           range.size(), to);
             });
  if (!transposed) evict_lines(tensor_, rows);
}

PackedWeights::~PackedWeights() {
  MappedFile::evict(tensors_.codes.tensor.bytes);
  MappedFile::evict(tensors_.scales.tensor.bytes);
  if (tensors_.zeros) MappedFile::evict(tensors_.zeros->tensor.bytes);
}

void PackedWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  if (rows.size() == 0) return;
  fetch(rows, columns);
  const int first_group = format().group_of(columns.begin);
  read_codes(rows, columns, panel);
  read_scales(rows, {first_group, first_group + panel.groups}, panel);
}

void PackedWeights::fetch(Range rows, Range columns) const {
  const auto fetch_view = [](const Fetcher& fetcher, const Tensor& tensor, const Packing& packing, int bits,
                             Range outputs, Portion inputs) {
    const auto stored_rows = static_cast<int>(tensor.shape[0]);
    const auto stored = [&](Range range) -> Range {
      if (!packing.runs_down) return range;
      return {range.begin * bits / 32, ceil_div(range.end * bits, 32)};
    };
    if ((packing.major == Major::kOutputs) == packing.runs_down)
      return fetcher.fetch_inputs(tensor, stored_rows, stored(inputs.wanted));
    Fetcher::fetch_rows(tensor, {stored(outputs), stored_rows}, inputs);
  };
  const WeightFormat& f = format();
  const int bits = bit_width(f.element);
  const Range read_columns = tensors_.order.empty() ? columns : Range{0, this->columns()};
  fetch_view(codes_, tensors_.codes.tensor, tensors_.codes.packing, bits, rows, {read_columns, this->columns()});
  const Range bands = {f.band_of(rows.begin), f.band_of(rows.end - 1) + 1};
  const int first_group = f.group_of(columns.begin);
  const Portion groups = {{first_group, first_group + f.groups(columns.size())}, f.groups(this->columns())};
  fetch_view(scales_, tensors_.scales.tensor, {tensors_.scales.major}, 0, bands, groups);
  if (tensors_.zeros) fetch_view(zeros_, tensors_.zeros->tensor, tensors_.zeros->packing, bits, bands, groups);
}

void PackedWeights::read_codes(Range rows, Range columns, WeightPanel& panel) const {
  const FieldView& codes = tensors_.codes;
  if (tensors_.order.empty()) {
    read_fields(codes, format().element, rows, columns, panel.codes.data());
  } else {
    const size_t width = this->columns();
    std::vector<uint8_t> stored(rows.size() * width);
    read_fields(codes, format().element, rows, {0, this->columns()}, stored.data());
    for (int row = 0; row < rows.size(); ++row) {
      std::transform(tensors_.order.begin() + columns.begin, tensors_.order.begin() + columns.end,
                     panel.codes.begin() + panel.index(row, 0),
                     [line = &stored[row * width]](int32_t column) { return line[column]; });
    }
  }
  if (lines_are_rows(codes.packing)) evict_lines(codes.tensor, rows);
}

void PackedWeights::read_scales(Range rows, Range groups, WeightPanel& panel) const {
  const Range bands = {format().band_of(rows.begin), format().band_of(rows.end - 1) + 1};
  const Tensor& scales = tensors_.scales.tensor;
  read_block(tensors_.scales.major, bands, groups, panel.scales.data(), [&](int line, Range range, float* to) {
    read_floats(scales, format().scale, line * scales.shape[1] + range.begin, range.size(), to);
  });
  spread_bands(format(), rows, groups.size(), panel.scales);
  if (!tensors_.zeros) return;
  read_fields(*tensors_.zeros, format().element, bands, groups, panel.zeros.data());
  spread_bands(format(), rows, groups.size(), panel.zeros);
  if (!format().zero_points &&
      std::ranges::count(panel.zeros, middle_code(format().element)) != std::ssize(panel.zeros)) {
    fail("tensor {} holds zero points that are not neutral, but the config says that the weights are symmetric",
         tensors_.zeros->tensor.name);
  }
}

}  // namespace nybble
