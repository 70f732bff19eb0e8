#pragma once

#include "backends/cuda/context.h"

namespace nybble::cuda {

// All that a linear layer does before its product: the norm, the input transform and the activation rounding.
// That is one kernel, or three for a rotation that a warp cannot do in its registers. Experts that agree share the work
// for a token; where they differ in a scale, a matrix or an order, it is done for each pair.
class InputStage {
 public:
  InputStage(Context& context, const LinearBank& bank);

  // Fills in the product's input, and the scales of its rows.
  void apply(const Matrix& input, int tokens, ProductArgs& product) const;

 private:
  // Adds the constants of one member to each kernel's.
  void add_member(const LinearLayer& layer, std::vector<InputConstants>& first, std::vector<InputConstants>& last);
  template <typename T>
  const T* keep(const std::vector<T>& values);

  Context& context_;
  int inputs_;
  int stride_;
  int pairs_an_input_;
  int rows_a_token_ = 1;  // that it prepares
  bool needed_;
  int dense_ = 0;  // the size of the matrix between the first and the last kernel; 0 if they are one
  PrologueArgs first_;
  PrologueArgs last_;
  std::vector<DeviceBuffer> constants_;
};

}  // namespace nybble::cuda
