#include "backends/cuda/expanded_mla.h"

#include <algorithm>

#include "backends/cuda/expanded_mla_launches.h"
#include "backends/cuda/tensor_map.h"

namespace nybble::cuda {
namespace {

CUtensorMap panels_of(const uint16_t* data, const Matrix& shape, int rows) {
  return tensor_map(data, CU_TENSOR_MAP_DATA_TYPE_UINT16, {shape.columns, rows}, sizeof(uint16_t) * shape.stride,
                    {64, kMlaTileRows}, CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace

// A slab has as many keys as a step has rows, so it takes about the memory that the absorbed queries have just left.
MlaExpander::MlaExpander(Context& context, int heads, const MlaHead& head)
    : context_(context),
      interleaved_(head.interleaved),
      slab_keys_(context.options.limits.rows / kMlaTileRows * kMlaTileRows),
      expanded_at_(sizeof(uint16_t) * slab_keys_ * kWidestLatent),
      carried_at_(expanded_at_ + sizeof(uint16_t) * slab_keys_ * heads * (kMlaPlain + kMlaValue)) {
  const int tiles = ceil_div(context.options.limits.rows, kMlaTileRows);
  context.activations.reserve(carried_at_ + sizeof(float) * kMlaCarriedFloats * heads * tiles);
}

// The tiles of the longest sequences come first.
DeviceStep MlaExpander::absorbed_step() const {
  DeviceStep step = context_.step;
  step.rows = 0;
  for (const SequenceSpan& span : context_.spans) {
    const int tiles = span.rows < kMinExpandedRows ? 0 : ceil_div(span.rows, kQueryTileRows);
    if (tiles == 0) step.rows = span.first_row + span.rows;
    step.tiles += tiles;
    step.query_tiles -= tiles;
  }
  return step;
}

void MlaExpander::attend(const AttentionArgs& args, Linear& expansion, const Matrix& queries,
                         const Matrix& output) const {
  const Queue& queue = context_.queue;
  const int columns = args.shape.heads * (kMlaPlain + kMlaValue);
  auto* scratch = context_.activations.as<uint8_t>();
  const Matrix latents = {scratch, Element::kBF16, kWidestLatent, kWidestLatent};
  const Matrix expanded = {scratch + expanded_at_, Element::kBF16, columns, columns};
  for (const SequenceSpan& span : context_.spans) {
    if (span.rows < kMinExpandedRows) continue;
    check(launch_turn_queries(queue, args, queries, {span.first_row, span.first_row + span.rows}, interleaved_));
    for (int first = 0; first < span.context(); first += slab_keys_) {
      const Range keys = {first, std::min(span.context(), first + slab_keys_)};
      check(launch_gather_latents(queue, args, span, keys, latents.row<uint16_t>(0)));
      expansion.apply(latents.slice({kMlaRotary, kWidestLatent}), expanded, keys.size());
      check(launch_expanded_mla(queue, {.queries = panels_of(queries.row<uint16_t>(span.first_row), queries, span.rows),
                                        .latents = panels_of(latents.row<uint16_t>(0), latents, keys.size()),
                                        .expanded = panels_of(expanded.row<uint16_t>(0), expanded, keys.size()),
                                        .span = span,
                                        .keys = keys,
                                        .heads = args.shape.heads,
                                        .score_scale = args.score_scale,
                                        .value_scale = args.kv_scales.value,
                                        .carried = reinterpret_cast<float4*>(scratch + carried_at_),
                                        .output = output}));
    }
  }
}

}  // namespace nybble::cuda
