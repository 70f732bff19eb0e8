#pragma once

// The limits that the OpenCL kernels put on a device and on a layer. The kernel table and devices.cpp refuse by them.

#include "backends/opencl/device/arguments.h"
#include "formats/scheme.h"
#include "ops/platform.h"

namespace nybble::opencl {

// Work-items of a group.
inline constexpr int kWideGroup = 256;
inline constexpr int kNarrowGroup = 64;
inline constexpr int kKeyTile = 128;

// Whose queries fit the least local memory.
inline constexpr int kWidestHead = 640;

// What every device of the full profile has.
inline constexpr uint64_t kLeastLocalBytes = 32 << 10;

// Both sides are integers, the inputs fit signed bytes, and a chunk has one scale on each side.
inline bool takes_integer_dots(const Platform& platform, const Scheme& scheme) {
  const auto& rounding = scheme.activations;
  return platform.extensions.integer_dots && is_integer(scheme.weights.element) && scheme.weights.group % kChunk == 0 &&
         rounding && is_integer(rounding->element) && !rounding->has_zero_point() && rounding->group % kChunk == 0;
}

}  // namespace nybble::opencl
