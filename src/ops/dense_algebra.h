#pragma once

// The two steps of calibration whose work grows fastest with a layer's inputs. Each device takes them from a library.
// Matrices are square, row-major and in host memory, and only their upper triangles count.

#include "base/function_ref.h"
#include "base/integers.h"

namespace nybble {

class DenseAlgebra {
 public:
  // Writes so many rows of X, one after the other.
  using RowWriter = FunctionRef<void(Range rows, float* batch)>;

  virtual ~DenseAlgebra() = default;

  // Makes a matrix of zeros X^T X.
  virtual void gram(int rows, RowWriter write, float* matrix, int size) = 0;
  // Replaces a symmetric matrix H by the U for which H = U^T U. False unless H is positive definite.
  virtual bool cholesky(float* matrix, int size) = 0;
};

}  // namespace nybble
