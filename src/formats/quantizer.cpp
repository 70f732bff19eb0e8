#include "formats/quantizer.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "base/error.h"
#include "base/strings.h"
#include "base/thread_pool.h"
#include "formats/quantizer_loops.h"
#include "formats/scale_search.h"

namespace nybble {
namespace {

struct NamedFormat {
  std::string_view name;
  WeightFormat format;
};

// Float scales are exact in bf16, since other engines load them in the model's type.
constexpr std::array<NamedFormat, 7> kFormats = {{
    {"mxfp4", mx_format(Element::kE2M1)},
    {"mxfp6", mx_format(Element::kE2M3)},
    {"mxfp8", mx_format(Element::kE4M3)},
    {"nvfp4", kNvfp4},
    {"fp8", {Element::kE4M3, Element::kBF16}},
    {"int8", {Element::kInt8, Element::kBF16}},
    {"int4", {Element::kInt4, Element::kBF16, 128, true}},
}};

// Rows that are read at a time, so that their floats stay in the cache.
constexpr int kBandRows = 32;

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

Rotation block_hadamard(int size, int inputs, std::string_view layer) {
  Rotation rotation = Rotation::hadamard(size);
  if (inputs % size != 0)
    fail("--rotation {} does not divide the {} inputs of {}; {} does", size, inputs, layer, inputs & -inputs);
  return rotation;
}

void RotatedWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  const Range blocks = {columns.begin / size_ * size_, round_up(columns.end, size_)};
  floats_->read(rows, blocks, panel);
  for (int row = 0; row < rows.size(); ++row) {
    float* values = panel.values.data() + panel.index(row, 0);
    rotate_weights(size_, {values, values + blocks.size()});
    if (blocks.size() == columns.size()) continue;
    memmove(panel.values.data() + size_t{1} * row * columns.size(), values + columns.begin - blocks.begin,
            sizeof(float) * columns.size());
  }
  panel.reshape(format(), rows.size(), columns.size());
}

float SharedOuterScale::get() {
  std::call_once(measured_, [&] {
    ThreadPool pool(threads_);
    std::vector<float> largest(pool.size());
    std::vector<WeightPanel> panels(pool.size());
    for (const auto& floats : members_) {
      pool.run(ceil_div(floats->rows(), kBandRows), [&](int band, int worker) {
        floats->read_rows({band * kBandRows, std::min(floats->rows(), (band + 1) * kBandRows)}, panels[worker]);
        float own = largest[worker];
        for (const float value : panels[worker].values) own = larger_magnitude(own, value);
        largest[worker] = own;
      });
    }
    members_.clear();
    scale_ = scale_search::outer_scale_for(std::accumulate(largest.begin(), largest.end(), 0.0F, larger_magnitude));
  });
  return scale_;
}

QuantizedWeights::QuantizedWeights(std::shared_ptr<const WeightSource> floats, const WeightFormat& format,
                                   std::shared_ptr<SharedOuterScale> outer)
    : WeightSource(format, floats->rows(), floats->columns()), floats_(std::move(floats)) {
  if (!format.has_outer_scale()) return;
  outer_ = outer ? std::move(outer) : std::make_shared<SharedOuterScale>(1);
  outer_->add(floats_);
}

void QuantizedWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  // A scale for the whole row needs the whole row, whichever columns are wanted.
  const Range needed = format().group == 0 ? Range{0, this->columns()} : columns;
  const int width = format().group == 0 ? needed.size() : format().group;
  const float outer = outer_scale();
  WeightPanel floats;
  for (int row = 0; row < panel.rows; ++row) {
    if (row % kBandRows == 0)
      floats_->read({rows.begin + row, std::min(rows.end, rows.begin + row + kBandRows)}, needed, floats);
    const std::span<const float> values(floats.values.data() + floats.index(row % kBandRows, 0), needed.size());
    for (int group = 0; group < panel.groups; ++group) {
      const int first = group * width;
      const GroupScale scale =
          choose_scale(format(), outer, values.subspan(first, std::min(width, needed.size() - first)));
      panel.scales[panel.group_index(row, group)] = scale.block;
      if (format().zero_points) panel.zeros[panel.group_index(row, group)] = static_cast<uint8_t>(scale.zero);
      encode_group(format().element, scale,
                   values.subspan(first + columns.begin - needed.begin, std::min(width, columns.size() - first)),
                   panel.codes.data() + panel.index(row, first));
    }
  }
}

}  // namespace nybble
