#include "backends/cuda/weight_layout.h"

#include <algorithm>

namespace nybble::cuda {
namespace {

bool holds(Scaling scaling, const WeightFormat& format, int inputs) {
  const bool whole_rows = format.groups(inputs) == 1;
  if (scaling == Scaling::kNone) return whole_rows && !format.zero_points;
  if (scaling == Scaling::kMx || scaling == Scaling::kFolded) return format.is_mx();
  if (scaling == Scaling::kNv) return format == kNvfp4;
  return whole_rows || format.group % (kTileInputs / groups_in_record(scaling)) == 0;
}

}  // namespace

std::optional<WeightLayout> layout_for(const WeightFormat& format, int inputs) {
  const Element element = format.has_scales() ? format.element : Element::kBF16;
  const auto* decoder = std::ranges::find_if(
      kDecoders, [&](const Decoder& row) { return row.element == element && holds(row.scaling, format, inputs); });
  if (decoder == kDecoders.end()) return std::nullopt;
  WeightLayout layout{element, decoder->scaling, format.zero_points, ceil_div(inputs, kTileInputs)};
  if (layout.scaling == Scaling::kGroup64) {
    layout.tiles_per_record = format.groups(inputs) == 1 ? layout.tiles : format.group / kTileInputs;
  }
  layout.record_bytes = record_bytes(layout.element, layout.scaling, layout.zero_points);
  layout.records_at = layout.tiles * tile_bytes(layout.element);
  layout.terms_at = layout.records_at + ceil_div(layout.tiles, layout.tiles_per_record) * layout.record_bytes;
  // Strips start on a line of the cache, where that adds less than 1%.
  const int bytes = layout.terms_at + kStripRows * static_cast<int>(sizeof(RowTerms));
  layout.strip_bytes = round_up(bytes, 128) - bytes < bytes / 100 ? round_up(bytes, 128) : bytes;
  return layout;
}

bool fits_fp8_gemm(const Scheme& scheme, int inputs) {
  if (!scheme.activations) return false;
  const WeightFormat& weights = scheme.weights;
  const ActivationRounding& rounding = *scheme.activations;
  if (has_step_scales(rounding))
    return weights.element == Element::kE4M3 && (weights.groups(inputs) == 1 || weights.group % kByteStepInputs == 0) &&
           !weights.is_mx();
  const bool row_scales = holds(Scaling::kNone, weights, inputs) && !weights.is_mx();
  if (weights.element == Element::kInt8)
    return row_scales && rounding.element == Element::kInt8 && rounding.group == 0 && !rounding.has_zero_point();
  return (weights == mx_format(Element::kE2M1) || (weights.element == Element::kE4M3 && row_scales)) &&
         (is_mx(rounding) || (rounding.element == Element::kE4M3 && rounding.group == 0));
}

}  // namespace nybble::cuda
