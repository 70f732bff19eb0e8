#pragma once

#include "backends/cuda/context.h"

namespace nybble::cuda {

// All that a linear layer does before its product: the norm, the input transform and the activation rounding.
// That is one kernel, or three for a rotation that a warp cannot do in its registers.
class InputStage {
 public:
  InputStage(Context& context, const LinearLayer& layer);

  // Fills in the product's input and its scales.
  void apply(const Matrix& input, ProductArgs& product) const;

 private:
  Context& context_;
  int inputs_;
  int stride_;
  bool needed_;
  int dense_ = 0;  // the size of the matrix between the first and the last kernel; 0 if they are one
  PrologueArgs first_;
  PrologueArgs last_;
  DeviceBuffer gains_;
  DeviceBuffer matrix_;
  DeviceBuffer order_;
};

}  // namespace nybble::cuda
