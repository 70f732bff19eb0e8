#pragma once

// The matrix that rotates a linear layer's input before it is rounded, as in QuaRot and SpinQuant. Dialects put one
// into a Scheme, and each back end's input stage applies it.

#include <memory>
#include <span>
#include <vector>

#include "base/function_ref.h"

namespace nybble {

// Multiplies each block of size() consecutive inputs, from the right, by the Kronecker product M x S. S is Sylvester's
// matrix of +-1, which takes a fast transform; M is a small dense one, and holds the normalisation. A Hadamard matrix
// of a power of two has a 1 x 1 M, and a tuned matrix a 1 x 1 S.
class Rotation {
 public:
  // Sylvester's matrix over the root of its size, which is a power of two.
  static Rotation hadamard(int size);
  // Any matrix times `factor`, split with the largest S that it holds. `read_row(i, row)` fills one row.
  static Rotation of_matrix(int size, double factor, FunctionRef<void(int, std::span<float>)> read_row);

  int size() const { return sylvester_ * dense_; }
  int sylvester() const { return sylvester_; }
  int dense() const { return dense_; }
  // M, row-major.
  const std::vector<float>& matrix() const { return *matrix_; }
  float at(int row, int column) const;

  // The same rotation with an S of at most this size, a power of two.
  Rotation with_sylvester_up_to(int most) const;

  bool operator==(const Rotation& other) const;

 private:
  Rotation(int sylvester, int dense, std::vector<float> matrix);

  int sylvester_;
  int dense_;
  std::shared_ptr<const std::vector<float>> matrix_;
};

}  // namespace nybble
