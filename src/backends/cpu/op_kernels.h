#pragma once

// The CPU's vector kernels for portable ops, for the kernel table to load. A state or a cache keeps
// the layout of the op's reference. Most take only sizes that are whole vectors.

#include "backends/cpu/kernels.h"

namespace nybble::cpu {

// The most floats in a vector.
inline constexpr int kWidestLanes = 16;

// For causal_conv, selective_scan and kimi_delta_rule.
std::unique_ptr<OpKernel> load_recurrence(const Context& context, const OpProblem& problem);
// For gelu, squared_relu and gated_read.
std::unique_ptr<OpKernel> load_elementwise(const Context& context, const OpProblem& problem);
// For indexer, sparse_mla and sparse_gqa.
std::unique_ptr<OpKernel> load_sparse_attention(const Context& context, const OpProblem& problem);
// For lora_shrink and lora_expand.
std::unique_ptr<OpKernel> load_lora(const Context& context, const OpProblem& problem);

template <typename OwnOp>
class StatefulKernel : public OpKernel {
 public:
  StatefulKernel(const Context& context, const OpProblem& problem)
      : context_(context), op_(dynamic_cast<const OwnOp&>(*problem.op)) {}

  void allocate_state(int slots) final {
    state_ = HostBuffer(slots * op_.state_bytes(Element::kF32), HostBuffer::Pages::kGrowing);
  }

 protected:
  const Context& context() const { return context_; }
  const OwnOp& op() const { return op_; }
  OpHost host() const { return context_.backend.op_host(state_.as<float>()); }
  float* slot(int32_t index) const { return state_.as<float>() + index * op_.state_floats(); }

 private:
  Context context_;
  OwnOp op_;
  HostBuffer state_;
};

}  // namespace nybble::cpu
