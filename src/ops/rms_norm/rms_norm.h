#pragma once

// RMS norm of each run of columns that is as long as the weights: of a whole row, or of each head. With a second input
// of the same width, the result is multiplied by the SiLU of that. It may work in place. A plain norm of whole fp32
// rows is fused into the GEMMs that read it.

#include "ops/linear.h"
#include "ops/portable_op.h"

namespace nybble {

struct RmsNormOp : PortableOp {
  // With `adds`, the result is added to the output, and that sum is multiplied by `sum_factor`.
  explicit RmsNormOp(RmsNorm own, bool own_adds = false, float own_sum_factor = 1)
      : norm(std::move(own)), adds(own_adds), sum_factor(own_sum_factor) {}

  std::string_view name() const override { return "rms_norm"; }
  bool accumulates() const override { return adds; }
  std::string describe() const override;
  std::vector<float> constants() const override { return norm.weight; }
  int threads() const override { return size() <= 256 ? 64 : 256; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int size() const { return static_cast<int>(norm.weight.size()); }

  RmsNorm norm;
  bool adds;
  float sum_factor;
};

// 1 / sqrt(mean(x^2) + epsilon), which the emulated GEMM and attention share.
double inverse_rms(std::span<const float> values, float epsilon);

}  // namespace nybble
