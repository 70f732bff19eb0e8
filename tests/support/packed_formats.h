#pragma once

#include <vector>

#include "formats/scheme.h"

namespace nybble::test {

// Every low-bit format that has a fused kernel on every back end.
inline std::vector<WeightFormat> packed_formats() {
  using enum Element;
  return {mx_format(kE2M1),
          mx_format(kE2M3),
          mx_format(kE3M2),
          mx_format(kE4M3),
          mx_format(kE5M2),
          kNvfp4,
          {kE4M3, kBF16},
          {kE4M3, kF32, 0, false, 0},
          {kE4M3, kF32, 128, false, 128},
          {kE4M3, kE8M0, 128, false, 128},
          {kE4M3, kF16, 32},
          {kE5M2, kF32},
          {kInt4, kF16, 128, true},
          {kInt4, kBF16, 64, true},
          {kInt4, kBF16, 32, true},
          {kInt4, kF16, 32},
          {kInt4, kF16, 16},
          {kInt4, kF16, 16, true},
          {kInt4, kF16, 0, true},
          {kInt8, kF32},
          {kInt8, kBF16, 0, true},
          {kInt8, kF16, 128},
          {kInt8, kF16, 32, true},
          {kInt8, kF16, 16, true}};
}

}  // namespace nybble::test
