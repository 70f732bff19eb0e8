#pragma once

// The host's side of portable ops, which the CUDA and the OpenCL back end share. Each of them adds only its memory and
// its launch.

#include <vector>

#include "backends/gpu/portable_args.h"
#include "ops/portable_op.h"

namespace nybble::gpu {

// What portable kernels read of the running step, as one list of words. Their places follow from the step's counts.
class PortableStep {
 public:
  static size_t max_words(const StepLimits& limits);
  explicit PortableStep(const StepLimits& limits) : adapters_(limits.adapters) { words_.reserve(max_words(limits)); }

  void fill(const Step& step);

  const std::vector<int32_t>& words() const { return words_; }
  int sequences_at() const { return sequences_at_; }
  int sequences() const { return sequences_; }

 private:
  int adapters_;
  std::vector<int32_t> words_;
  int sequences_at_ = 0;
  int sequences_ = 0;
};

class PortableKernel : public OpKernel {
 public:
  void apply(const OpCall& call) final;

 protected:
  using Operands = std::array<Matrix, kOutputOperand + 1>;  // without data where an input is not used

  PortableKernel(std::shared_ptr<const PortableOp> op, const PortableStep& step) : op_(std::move(op)), step_(step) {}

  const PortableOp& op() const { return *op_; }
  // The offsets in `args` are zero, as for operands that a kernel gets by their address, and so is `pages_at`.
  virtual void launch(const std::array<int, 3>& blocks, const Operands& operands, PortableArgs args) = 0;

 private:
  std::shared_ptr<const PortableOp> op_;
  const PortableStep& step_;
};

}  // namespace nybble::gpu
