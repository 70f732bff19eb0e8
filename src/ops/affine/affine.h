#pragma once

// output = clamp(input * scale + offset, low, high), where the scales and the offsets repeat along a row. Encoders
// normalize pixels with it, and Gemma 4's clips its activations. It may work in place.

#include <cmath>

#include "ops/portable_op.h"

namespace nybble {

struct AffineOp : PortableOp {
  AffineOp(std::vector<float> own_scales, std::vector<float> own_offsets, float own_low = -INFINITY,
           float own_high = INFINITY)
      : scales(std::move(own_scales)), offsets(std::move(own_offsets)), low(own_low), high(own_high) {}

  std::string_view name() const override { return "affine"; }
  // The scales, and then the offsets.
  std::vector<float> constants() const override;
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  std::vector<float> scales;
  std::vector<float> offsets;
  float low;
  float high;
};

}  // namespace nybble
