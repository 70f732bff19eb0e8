#include "formats/quantizer.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/error.h"
#include "base/strings.h"

namespace nybble {
namespace {

struct NamedFormat {
  std::string_view name;
  WeightFormat format;
};

constexpr std::array<NamedFormat, 4> kFormats = {{
    {"mxfp4", mx_format(Element::kE2M1)},
    {"mxfp8", mx_format(Element::kE4M3)},
    {"int8", {Element::kInt8, Element::kF32}},
    {"int4", {Element::kInt4, Element::kBF16, 128, true}},
}};

struct GroupScale {
  float scale = 1;
  int zero = 0;
};

float storable(const WeightFormat& format, float scale) {
  const float stored = decode(format.scale, encode(format.scale, scale));
  return stored == 0 ? 1 : stored;
}

GroupScale choose_scale(const WeightFormat& format, std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = larger_magnitude(largest, value);
  if (format.is_mx()) return {decode_e8m0(mx_scale_byte(largest, minifloat(format.element), ScaleRule::kEven))};
  const int middle = middle_code(format.element);
  if (!format.zero_points || !std::isfinite(largest)) return {storable(format, largest / (middle - 1)), middle};
  const float low = std::min(0.0F, *std::ranges::min_element(values));
  const float high = std::max(0.0F, *std::ranges::max_element(values));
  const float top_code = 2 * middle - 1;
  const float scale = storable(format, (high - low) / top_code);
  return {scale, static_cast<int>(std::min(std::rint(-low / scale), top_code))};
}

void encode_group(Element element, GroupScale group, std::span<const float> values, uint8_t* codes) {
  if (!is_integer(element)) {
    const Minifloat codec = minifloat(element);
    for (size_t i = 0; i < values.size(); ++i) codes[i] = codec.encode(values[i] / group.scale);
    return;
  }
  // Adding this rounds to an integer, ties to even, in a form that vectorises on any processor.
  constexpr float kShifter = 0x1.8p23F;
  const float top_code = 2 * middle_code(element) - 1;
  for (size_t i = 0; i < values.size(); ++i) {
    const float code = (values[i] / group.scale + kShifter) - kShifter + static_cast<float>(group.zero);
    codes[i] = static_cast<uint8_t>(std::min(top_code, std::max(0.0F, code)));
  }
}

}  // namespace

bool is_quantizer_name(std::string_view name) {
  return std::ranges::find(kFormats, name, &NamedFormat::name) != kFormats.end();
}

std::string quantizer_names() {
  std::vector<std::string> names;
  names.reserve(kFormats.size());
  for (const NamedFormat& format : kFormats) names.emplace_back(format.name);
  return join(names);
}

WeightFormat quantizer_format(std::string_view name, int inputs) {
  const auto* named = std::ranges::find(kFormats, name, &NamedFormat::name);
  if (named == kFormats.end()) fail("cannot quantize to '{}'; use {}", name, quantizer_names());
  WeightFormat format = named->format;
  while (format.group > kMxBlock && inputs % format.group != 0) format.group /= 2;
  return format;
}

void QuantizedWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  // A scale for the whole row needs the whole row, whichever columns are wanted.
  const Range needed = format().group == 0 ? Range{0, this->columns()} : columns;
  const int width = format().group == 0 ? needed.size() : format().group;
  WeightPanel floats;
  floats_->read(rows, needed, floats);
  for (int row = 0; row < panel.rows; ++row) {
    const std::span<const float> values(floats.values.data() + floats.index(row, 0), needed.size());
    for (int group = 0; group < panel.groups; ++group) {
      const int first = group * width;
      const GroupScale scale = choose_scale(format(), values.subspan(first, std::min(width, needed.size() - first)));
      panel.scales[panel.group_index(row, group)] = scale.scale;
      if (format().zero_points) panel.zeros[panel.group_index(row, group)] = scale.zero;
      encode_group(format().element, scale,
                   values.subspan(first + columns.begin - needed.begin, std::min(width, columns.size() - first)),
                   panel.codes.data() + panel.index(row, first));
    }
  }
}

}  // namespace nybble
