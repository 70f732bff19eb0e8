// cpu_lora_shrink and cpu_lora_expand: the ops' own loops, with dot products in vectors of fp32. Reading the adapters'
// weights bounds both.

#include "ops/lora.h"

#include "backends/cpu/op_kernels.h"
#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/lora.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// Several rows at once share the input's loads, and hide the latency of each other's adds.
template <int kRows>
HWY_INLINE void add_dots_of(std::span<const float> input, const float* weights, size_t stride, float* sums) {
  Floats dots[kRows];
  for (Floats& dot : dots) dot = hn::Zero(kF32);
  const size_t whole = input.size() / kLanes * kLanes;
  for (size_t i = 0; i < whole; i += kLanes) {
    const Floats values = hn::LoadU(kF32, &input[i]);
    for (int row = 0; row < kRows; ++row)
      dots[row] = hn::MulAdd(values, hn::LoadU(kF32, weights + row * stride + i), dots[row]);
  }
  for (int row = 0; row < kRows; ++row) {
    float dot = sum_of(dots[row]);
    for (size_t i = whole; i < input.size(); ++i) dot += input[i] * weights[row * stride + i];
    sums[row] += dot;
  }
}

void add_dots(std::span<const float> input, const float* weights, int stride, std::span<float> sums) {
  constexpr int kRows = 4;
  size_t row = 0;
  for (; row + kRows <= sums.size(); row += kRows)
    add_dots_of<kRows>(input, weights + row * stride, stride, &sums[row]);
  for (; row < sums.size(); ++row) add_dots_of<1>(input, weights + row * stride, stride, &sums[row]);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {
namespace {

class LoraKernel final : public OpKernel {
 public:
  LoraKernel(const Context& context, const OpProblem& problem)
      : context_(context), op_(std::dynamic_pointer_cast<const LoraOp>(problem.op)) {}

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    op_->multiply(call, context_.backend.op_host(nullptr), NYBBLE_FOR_TARGET(context_.simd.target, add_dots));
  }

 private:
  Context context_;
  std::shared_ptr<const LoraOp> op_;
};

}  // namespace

std::unique_ptr<OpKernel> load_lora(const Context& context, const OpProblem& problem) {
  return std::make_unique<LoraKernel>(context, problem);
}

}  // namespace nybble::cpu
#endif
