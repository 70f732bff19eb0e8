#pragma once

// The dense linear algebra of calibration, from OpenBLAS. Nothing else needs that library, so it is opened at run time.
// Each call stays on its caller's thread, and callers cut their work the same way for any number of threads.

#include <span>

namespace nybble::blas {

// Fails with the name of the package if the library is missing.
void require();

// Part of a row-major matrix.
struct Operand {
  const float* data;
  int stride;
  bool transposed = false;
};

// sum[rows, columns] += left[rows, depth] right[depth, columns]
void add_product(int rows, int columns, int depth, Operand left, Operand right, float* sum, int sum_stride);

// Replaces the upper triangle of a symmetric matrix H by the U for which H = U^T U. False unless H is positive
// definite.
bool cholesky(std::span<float> matrix, int size);

}  // namespace nybble::blas
