#pragma once

// The RMS norm, prescale, rotation and reordering of one input row, which the CPU's GEMM kernels (linear-inl.h) run
// before they round it. The constants are laid out once, at load.

#include <optional>
#include <vector>

#include "backends/cpu/simd.h"
#include "ops/linear.h"

namespace nybble::cpu {

// All that a linear layer does to a row before it rounds it: the norm and the input transform.
struct InputStage {
  InputStage(const Simd& simd, const LinearLayer& layer);

  size_t scratch_floats() const { return 2 * stride; }
  // Returns where in `scratch` the row now stands, aligned and padded with zeros to a multiple of 32.
  float* apply(const float* row, float* scratch) const { return run(*this, row, scratch); }

  int inputs;
  int stride;  // of each half of the scratch, with room to write a few vectors too far
  std::optional<float> norm_epsilon;
  std::vector<float> gains;  // padded with zeros
  int sylvester = 1;
  int dense = 0;  // 0 if there is no rotation
  int matrix_stride = 0;
  std::vector<float> matrix;  // the rotation's dense factor, each row padded with zeros
  std::vector<int32_t> order;
  float* (*run)(const InputStage&, const float*, float*);
};

}  // namespace nybble::cpu
