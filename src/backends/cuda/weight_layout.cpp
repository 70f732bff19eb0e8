#include "backends/cuda/weight_layout.h"

namespace nybble::cuda {
namespace {

std::optional<Scaling> scaling_for(const WeightFormat& format, int inputs) {
  if (!format.has_scales()) return Scaling::kNone;
  if (format.is_mx() && (format.element == Element::kE2M1 || format.element == Element::kE4M3)) return Scaling::kMx;
  const bool whole_rows = format.groups(inputs) == 1;
  if (format.element == Element::kInt8 && whole_rows && !format.zero_points) return Scaling::kNone;
  if (format.element != Element::kInt4) return std::nullopt;
  if (whole_rows || format.group % 64 == 0) return Scaling::kGroup64;
  if (format.group % 32 == 0) return Scaling::kGroup32;
  return std::nullopt;
}

}  // namespace

std::optional<WeightLayout> layout_for(const WeightFormat& format, int inputs) {
  const std::optional<Scaling> scaling = scaling_for(format, inputs);
  if (!scaling) return std::nullopt;
  WeightLayout layout{format.has_scales() ? format.element : Element::kBF16, *scaling, format.zero_points,
                      ceil_div(inputs, kTileInputs)};
  if (layout.scaling == Scaling::kGroup64) {
    layout.tiles_per_record = format.groups(inputs) == 1 ? layout.tiles : format.group / kTileInputs;
  }
  layout.record_bytes = record_bytes(layout.element, layout.scaling, layout.zero_points);
  layout.records_at = layout.tiles * tile_bytes(layout.element);
  layout.terms_at = layout.records_at + ceil_div(layout.tiles, layout.tiles_per_record) * layout.record_bytes;
  // Strips start on a sector of memory.
  layout.strip_bytes = round_up(layout.terms_at + kStripRows * static_cast<int>(sizeof(RowTerms)), 32);
  return layout;
}

}  // namespace nybble::cuda
