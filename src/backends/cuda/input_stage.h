#pragma once

// Launches the prologue of a GEMM, which makes its input from the layer's: the norm, the transform and the rounding.
// linear.cpp keeps one for each layer, and device/prologue.cu has the kernels.

#include "backends/cuda/context.h"
#include "backends/cuda/prologue_launches.h"
#include "backends/gpu/gemm_plan.h"
#include "ops/neighbours.h"

namespace nybble::cuda {

// How a GEMM's tensor cores take their input.
struct InputForm {
  Element type = Element::kBF16;  // or E4M3, int8 or E2M1
  bool keeps_blocks = false;      // MX and NVFP4 as their codes and scales, and not as values
};

// All that a linear layer does before its GEMM: the norm, the input transform and the activation rounding.
// That is one kernel, or three for a rotation that a warp cannot do in its registers.
class InputStage {
 public:
  InputStage(Context& context, const GroupedLinear& grouped);

  // Fills in the GEMM's input, and the scales of its rows.
  void apply(const Matrix& input, int tokens, InputForm form, GemmArgs& gemm, const Neighbours& neighbours) const;

  // The same for the GEMV, which does a plain prologue itself: that is returned, and not launched.
  std::optional<PrologueArgs> hand_over(const Matrix& input, GemmArgs& gemm) const;

  // The constants of its last kernel, or of its only one.
  const PrologueArgs& last() const { return last_; }

 private:
  // Adds the constants of one member to each kernel's.
  void add_member(const LinearLayer& layer, std::vector<InputConstants>& first, std::vector<InputConstants>& last);
  template <typename T>
  const T* keep(const std::vector<T>& values);

  Context& context_;
  int inputs_;
  int stride_;
  gpu::ProloguePlan plan_;
  bool is_of_chosen_experts_;
  int dense_ = 0;  // the size of the matrix between the first and the last kernel; 0 if they are one
  PrologueArgs first_;
  PrologueArgs last_;
  std::vector<DeviceBuffer> constants_;
};

}  // namespace nybble::cuda
