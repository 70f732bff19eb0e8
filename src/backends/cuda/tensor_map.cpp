#include "backends/cuda/tensor_map.h"

#include "backends/cuda/driver.h"
#include "base/error.h"

namespace nybble::cuda {

CUtensorMap tensor_map(const void* data, CUtensorMapDataType type, std::array<int, 2> size, cuuint64_t row_bytes,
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

}  // namespace nybble::cuda
