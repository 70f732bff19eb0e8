#include "backends/cuda/warpgroup_args.h"

#include <array>

#include "backends/cuda/driver.h"
#include "base/error.h"

namespace nybble::cuda {
namespace {

// Sizes are {columns, rows}. What a box has outside the matrix reads as zero.
CUtensorMap map_of(const void* data, CUtensorMapDataType type, std::array<int, 2> size, cuuint64_t row_bytes,
                   std::array<int, 2> box, CUtensorMapSwizzle swizzle) {
  static auto* const kEncode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  const std::array sizes = {static_cast<cuuint64_t>(size[0]), static_cast<cuuint64_t>(size[1])};
  const std::array box_sizes = {static_cast<cuuint32_t>(box[0]), static_cast<cuuint32_t>(box[1])};
  const std::array<cuuint32_t, 2> steps = {1, 1};
  CUtensorMap map;
  const CUresult status = kEncode(&map, type, 2, const_cast<void*>(data), sizes.data(), &row_bytes, box_sizes.data(),
                                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA refused a tensor map of {} x {} with error {}", size[1], size[0], int{status});
  return map;
}

}  // namespace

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
    return map_of(gemm.weights + bytes.begin, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                  {bytes.size() / kWeightMapUnit, members * ceil_div(gemm.outputs, kStripRows)}, layout.strip_bytes,
                  {box_bytes / kWeightMapUnit, tile.outputs / kStripRows}, CU_TENSOR_MAP_SWIZZLE_NONE);
  };
  args.codes = weights_map({0, layout.records_at}, tiles_a_step * tile_bytes(layout.element));
  if (args.record_bytes > 0) args.records = weights_map({layout.records_at, layout.terms_at}, args.record_bytes);
  if (!routed) {
    // Bytes go in pairs.
    args.tokens = map_of(gemm.input.data, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                         {ceil_div(layout.tiles, tiles_a_step) * kTileInputs, gemm.rows},
                         gemm.input.stride * bit_width(gemm.input.type) / 8, {kTileInputs, tile.rows},
                         CU_TENSOR_MAP_SWIZZLE_128B);
  }
  return args;
}

}  // namespace nybble::cuda
