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

std::string_view to_string(NarrowMma mma) { return mma == NarrowMma::kFp8 ? "FP8 mma" : "block-scaled mma"; }

bool has_narrow_mma(int compute_capability, NarrowMma mma) {
  return compute_capability / 10 == 12 || (mma == NarrowMma::kFp8 && compute_capability == 89);
}

std::optional<Element> narrow_input(NarrowMma mma, const Scheme& scheme, int inputs) {
  using enum Element;
  if (!scheme.activations) return std::nullopt;
  const WeightFormat& weights = scheme.weights;
  const ActivationRounding& rounding = *scheme.activations;
  if (mma == NarrowMma::kFp8) {
    if (weights.element == kE4M3 && !is_mx(rounding) && fits_fp8_gemm(scheme, inputs)) return kE4M3;
    return std::nullopt;
  }
  if (weights == kNvfp4 && is_nvfp4(rounding)) return kE2M1;
  const auto fits_e4m3 = [](Element element) { return !is_integer(element) && element != kE5M2; };
  if (!weights.is_mx() || !is_mx(rounding) || !fits_e4m3(weights.element) || !fits_e4m3(rounding.element))
    return std::nullopt;
  return weights.element == kE2M1 && rounding.element == kE2M1 ? kE2M1 : kE4M3;
}

}  // namespace nybble::cuda
