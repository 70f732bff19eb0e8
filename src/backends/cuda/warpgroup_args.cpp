#include "backends/cuda/warpgroup_args.h"

#include "backends/cuda/tensor_map.h"

namespace nybble::cuda {

WarpgroupArgs warpgroup_args(const GemmArgs& gemm, int members, const GemmCut& cut) {
  const Tile tile = cut.tile;
  const WeightLayout& layout = gemm.layout;
  const bool routed = gemm.routes.tiles != nullptr;
  const int tiles_a_step = gemm.has_byte_input() ? 2 : 1;
  // A step of bytes has two records of MX scales, one of a block's, or none where a scale serves the whole row.
  const int records_a_step = layout.scaling == Scaling::kFolded
                                 ? tiles_a_step
                                 : (!gemm.has_byte_input() || gemm.group_scales != nullptr ? 1 : 0);
  const int steps_a_record = ceil_div(layout.tiles_per_record, tiles_a_step);
  WarpgroupArgs args{.gemm = gemm,
                     .cut = cut,
                     .record_bytes = records_a_step * layout.record_bytes,
                     .records_a_half_step = (1U << 31) / steps_a_record,
                     .row_tiles = routed ? gemm.routes.max_tiles : ceil_div(gemm.rows, tile.rows),
                     .weight_blocks = ceil_div(gemm.outputs, tile.outputs),
                     .band = routed ? 1 : 8};
  const auto weights_map = [&](Range bytes, int box_bytes) {
    return tensor_map(gemm.weights + bytes.begin, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                      {bytes.size() / kWeightMapUnit, members * ceil_div(gemm.outputs, kStripRows)}, layout.strip_bytes,
                      {box_bytes / kWeightMapUnit, tile.outputs / kStripRows}, CU_TENSOR_MAP_SWIZZLE_NONE);
  };
  args.codes = weights_map({0, layout.records_at}, tiles_a_step * tile_bytes(layout.element));
  if (args.record_bytes > 0) args.records = weights_map({layout.records_at, layout.terms_at}, args.record_bytes);
  if (!routed) {
    // Bytes go in pairs.
    args.tokens = tensor_map(gemm.input.data, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                             {ceil_div(layout.tiles, tiles_a_step) * kTileInputs, gemm.rows},
                             gemm.input.stride * bit_width(gemm.input.type) / 8, {kTileInputs, tile.rows},
                             CU_TENSOR_MAP_SWIZZLE_128B);
  }
  args.reads_weights_once = routed ? tile.rows <= 64 : args.row_tiles == 1;
  return args;
}

}  // namespace nybble::cuda
