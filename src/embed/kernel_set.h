#pragma once

// A back end without a model, on which the Python package's ops run single layers over the caller's memory. layer_ops.h
// builds those layers.

#include <map>
#include <mutex>

#include "options/model_options.h"

namespace nybble::embed {

Matrix rows_from(Matrix matrix, int first);

// A back end, whose threads and scratch memory the layers of layer_ops.h share.
class KernelSet {
 public:
  // Of the options it reads those for the device. Longer calls than `max_tokens` run in pieces.
  KernelSet(const options::ModelOptions& options, int max_tokens);

  Device device() const { return platform_.device; }
  Element activation_type() const { return backend_->activation_type(); }

  void quantize(const Matrix& weights, const PackedMatrix& packed, void* stream);
  void round(const ActivationRounding& rounding, const Matrix& from, const Matrix& to, int rows, void* stream);

 private:
  friend class LinearOp;
  friend class ExpertsOp;

  std::unique_lock<std::mutex> enter(std::optional<void*> stream);
  // Calls `run` with each piece of the rows.
  void in_pieces(int rows, void* stream, FunctionRef<void(Range)> run);
  std::unique_ptr<Linear> load(const GroupedLinear& grouped, bool may_approximate, const std::string& kernel,
                               Selection& chosen);
  // Room for every pair of a call. Layers that ask alike get the same.
  Matrix pair_matrix(int use, int top_k, int columns);

  EngineOptions options_;
  Platform platform_;
  int max_tokens_;
  std::unique_ptr<Backend> backend_;
  std::map<std::array<int, 3>, Matrix> pair_matrices_;
  std::mutex mutex_;
};

}  // namespace nybble::embed
