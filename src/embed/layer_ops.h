#pragma once

// A linear layer and an MoE layer that run outside any model, on memory that the caller owns. The Python package's ops
// bind them.

#include "embed/kernel_set.h"

namespace nybble::embed {

struct LayerOptions {
  std::string activations = "auto";  // these two as the flags
  int rotation = 0;
  std::string kernel = "auto";
};

// Weights in host memory, which are repacked and not kept.
struct OpWeights {
  PackedMatrix matrix;
  std::vector<float> bias;  // may be empty
};

class LinearOp {
 public:
  LinearOp(std::shared_ptr<KernelSet> set, const OpWeights& weights, const LayerOptions& options);

  const KernelSet& set() const { return *set_; }
  const Selection& selection() const { return selection_; }
  void apply(const Matrix& input, const Matrix& output, int tokens, void* stream);

 private:
  std::shared_ptr<KernelSet> set_;
  int inputs_;
  int outputs_;
  Selection selection_;
  std::unique_ptr<Linear> kernel_;
};

// The weights of all experts stand one after another, and within `gate_up` an expert's gate before its up.
class ExpertsOp {
 public:
  ExpertsOp(std::shared_ptr<KernelSet> set, const OpWeights& gate_up, const OpWeights& down, const Routing& routing,
            const Gating& gating, const LayerOptions& options);

  const KernelSet& set() const { return *set_; }
  const Selection& selection() const { return selection_; }
  void apply(const Matrix& input, const Matrix& logits, const Matrix& output, int tokens, void* stream);

 private:
  std::shared_ptr<KernelSet> set_;
  int experts_;
  Selection selection_;
  std::unique_ptr<Linear> gate_up_;
  std::unique_ptr<Linear> down_;
  std::unique_ptr<Router> router_;
  Matrix mixed_;
  Matrix pair_outputs_;
};

}  // namespace nybble::embed
