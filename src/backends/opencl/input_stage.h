#pragma once

// Launches the prologue of an OpenCL GEMM, which makes its input from the layer's. linear.cpp keeps one for each layer,
// and device/prologue.cl has the kernel.

#include "backends/gpu/gemm_plan.h"
#include "backends/opencl/context.h"

namespace nybble::opencl {

// What a grouped GEMM does to its input before the GEMM: the norm, the transform, the rounding, and padding to whole
// chunks.
class InputStage {
 public:
  // With `keeps_codes`, Context::input_codes and input_scales get the rounded input as integers too.
  InputStage(Context& context, const GroupedLinear& grouped, bool keeps_codes);

  // Returns what the GEMM is to read.
  Rows apply(const Matrix& input, int tokens);

  // How many token-expert pairs read each of those rows.
  int pairs_an_input() const { return plan_.pairs_a_row; }
  int rounding_group() const { return args_.rounding.group; }

  // Empty unless the norm is all there is to do, which a GEMM may then do for itself.
  const Buffer& gains() const { return gains_; }
  float epsilon() const { return args_.epsilon; }

 private:
  Context& context_;
  bool keeps_codes_;
  gpu::ProloguePlan plan_;
  PrologueArgs args_{};
  Buffer constants_;
  Buffer gains_;
  std::optional<Launcher> prepare_;
};

}  // namespace nybble::opencl
