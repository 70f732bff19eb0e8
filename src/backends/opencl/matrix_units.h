#pragma once

// What the host knows of the instances in device/matrix_unit.cl. The kernel table, the search for devices, the GEMM
// and attention read it.

#include <algorithm>
#include <array>
#include <string_view>

#include "formats/scheme.h"
#include "ops/platform.h"

namespace nybble::opencl {

struct MatrixInstance {
  MatrixUnit unit;
  std::string_view name;         // in NYBBLE_OPENCL_MATRIX
  std::string_view options;      // for the compiler
  std::string_view instruction;  // for `explain`
  int lanes;
  // What the registers have room for.
  int max_rows;     // of a GEMM's tile
  int widest_head;  // in attention
};

inline constexpr auto kMatrixInstances = std::to_array<MatrixInstance>({
    {MatrixUnit::kPlain, "plain", "-DUNIT_PLAIN", "plain arithmetic", 16, 64, 256},
    {MatrixUnit::kNvidia, "nvidia", "-DUNIT_NVIDIA", "mma.sync", 32, 128, 256},
    {MatrixUnit::kCdna, "cdna", "-DUNIT_CDNA", "MFMA", 64, 128, 256},
    {MatrixUnit::kCdna4, "cdna4", "-DUNIT_CDNA4", "CDNA4's MFMA", 64, 128, 256},
    {MatrixUnit::kRdna3, "rdna3", "-DUNIT_RDNA3", "RDNA3's WMMA", 32, 64, 128},
    {MatrixUnit::kRdna4, "rdna4", "-DUNIT_RDNA4", "RDNA4's WMMA", 32, 64, 128},
    {MatrixUnit::kXmx, "xmx", "-DUNIT_XMX -cl-intel-256-GRF-per-thread", "XMX", 16, 32, 0},
});

inline constexpr int kScaledLanes = 64;  // of device/scaled_unit.cl

inline bool has_scaled_mfma(MatrixUnit unit) { return unit == MatrixUnit::kCdna4 || unit == MatrixUnit::kPlain; }

// The element in which scaled MFMA takes the input, if it takes both sides. E4M3 holds every FP6 value.
inline std::optional<Element> scaled_input_of(MatrixUnit unit, const Scheme& scheme) {
  const auto& [weights, rounding, transform] = scheme;
  const bool takes_weights =
      weights.is_mx() && !weights.has_blocks() && !is_integer(weights.element) && bit_width(weights.element) != 6;
  const bool takes_input =
      rounding && is_power_of_two_rule(rounding->rule) && rounding->group == kMxBlock && !is_integer(rounding->element);
  if (!has_scaled_mfma(unit) || !takes_weights || !takes_input) return std::nullopt;
  return bit_width(rounding->element) == 6 ? Element::kE4M3 : rounding->element;
}

// Of a platform that has a unit.
inline const MatrixInstance& matrix_instance(const Platform& platform) {
  return *std::ranges::find(kMatrixInstances, platform.extensions.matrix_unit, &MatrixInstance::unit);
}

}  // namespace nybble::opencl
