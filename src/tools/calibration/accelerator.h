#pragma once

// An NVIDIA GPU that helps with calibration. The model stays on the host, so the GPU holds one matrix at a time: it
// runs the dense layers' GEMMs, and finds the second moments and their Cholesky factors.

#include <map>

#include "ops/backend.h"
#include "ops/dense_algebra.h"

namespace nybble {

class Accelerator {
 public:
  // For a value of --device. Null for the CPU, which `auto` also takes if the GPU's libraries are missing.
  static std::unique_ptr<Accelerator> open(std::string_view device, int threads);

  Accelerator(Platform platform, int threads);

  DenseAlgebra& algebra() const { return *algebra_; }

  // As Linear::apply() of a layer that is no grouped GEMM, on matrices of fp32 in host memory.
  void multiply(const GroupedLinear& layer, const Matrix& input, const Matrix& output, int rows, ThreadPool& pool);

 private:
  // A back end frees no matrix, so layers of one shape share theirs.
  const Matrix& matrix_for(bool is_output, Element type, int columns);

  Platform platform_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<DenseAlgebra> algebra_;
  std::map<std::tuple<bool, Element, int>, Matrix> matrices_;
};

}  // namespace nybble
