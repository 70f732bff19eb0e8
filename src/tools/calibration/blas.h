#pragma once

// The dense linear algebra of calibration on the CPU, from OpenBLAS. Nothing else needs that library, so it is opened
// at run time. Each of its calls stays on one thread, and work is cut the same way for any number of threads.

#include <memory>

#include "base/thread_pool.h"
#include "ops/dense_algebra.h"

namespace nybble::blas {

// Fails with the name of the package if the library is missing.
void require();

// Part of a row-major matrix.
struct Operand {
  const float* data;
  int stride;
};

// sum[rows, columns] += left[rows, depth] right[depth, columns]
void add_product(int rows, int columns, int depth, Operand left, Operand right, float* sum, int sum_stride);

std::unique_ptr<DenseAlgebra> algebra_on(ThreadPool& pool);

}  // namespace nybble::blas
