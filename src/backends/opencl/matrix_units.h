#pragma once

// What the host knows of the instances in device/matrix_unit.cl. The kernel table, the search for devices and the GEMM
// read it.

#include <algorithm>
#include <array>
#include <string_view>

#include "ops/platform.h"

namespace nybble::opencl {

struct MatrixInstance {
  MatrixUnit unit;
  std::string_view name;  // in NYBBLE_OPENCL_MATRIX
  std::string_view macro;
  std::string_view instruction;  // for `explain`
  int lanes;
  int max_rows;  // of a tile whose sums fit the registers
};

inline constexpr auto kMatrixInstances = std::to_array<MatrixInstance>({
    {MatrixUnit::kPlain, "plain", "UNIT_PLAIN", "plain arithmetic", 32, 128},
    {MatrixUnit::kNvidia, "nvidia", "UNIT_NVIDIA", "mma.sync", 32, 128},
    {MatrixUnit::kCdna, "cdna", "UNIT_CDNA", "MFMA", 64, 128},
    {MatrixUnit::kCdna4, "cdna4", "UNIT_CDNA4", "CDNA4's MFMA", 64, 128},
    {MatrixUnit::kRdna3, "rdna3", "UNIT_RDNA3", "RDNA3's WMMA", 32, 128},
    {MatrixUnit::kRdna4, "rdna4", "UNIT_RDNA4", "RDNA4's WMMA", 32, 128},
    {MatrixUnit::kXmx, "xmx", "UNIT_XMX", "XMX", 16, 64},
});

// Of a platform that has a unit.
inline const MatrixInstance& matrix_instance(const Platform& platform) {
  return *std::ranges::find(kMatrixInstances, platform.extensions.matrix_unit, &MatrixInstance::unit);
}

}  // namespace nybble::opencl
