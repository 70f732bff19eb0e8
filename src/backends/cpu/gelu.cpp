// cpu_gelu. A task takes a row. In the reference's fp64, an encoder's activations would take as long as its GEMMs.

#include "ops/gelu/gelu.h"

#include <algorithm>
#include <array>

#include "backends/cpu/op_kernels.h"
#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gelu.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats gelu_by_tanh(Floats x) {
  constexpr Gating kForm = Gating::gelu();
  const Floats factor = hn::MulAdd(hn::Mul(x, x), hn::Set(kF32, kForm.alpha * kForm.cubic), hn::Set(kF32, kForm.alpha));
  return sigmoid(hn::Mul(x, factor), x);
}

// The normal distribution's tail by Abramowitz and Stegun's 7.1.26, which is good to 1e-7.
HWY_INLINE Floats gelu_by_erf(Floats x) {
  const Floats one = hn::Set(kF32, 1);
  const Floats z = hn::Mul(hn::Abs(x), hn::Set(kF32, 0.70710678F));
  const Floats t = hn::Div(one, hn::MulAdd(z, hn::Set(kF32, 0.3275911F), one));
  Floats series = hn::Zero(kF32);
  for (const float coefficient : {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
    series = hn::Mul(hn::Add(series, hn::Set(kF32, coefficient / 2)), t);
  const Floats tail = hn::Mul(series, exp_nonpositive(hn::Neg(hn::Mul(z, z))));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), tail, hn::Sub(one, tail)));
}

class GeluKernel final : public StatefulKernel<GeluOp> {
 public:
  GeluKernel(const Context& own, const OpProblem& problem) : StatefulKernel(own, problem) {}

  void apply(const OpCall& call) override {
    context().backend.pool().run(call.rows, [&](int row, int) HWY_ATTR {
      const float* from = call.inputs[0].row<float>(row);
      float* to = call.output.row<float>(row);
      const int whole = call.output.columns / kLanes * kLanes;
      for (int i = 0; i < whole; i += kLanes) activate(from + i, to + i);
      std::array<float, kLanes> last{};
      std::copy(from + whole, from + call.output.columns, last.data());
      activate(last.data(), last.data());
      std::copy_n(last.data(), call.output.columns - whole, to + whole);
    });
  }

 private:
  void activate(const float* from, float* to) const {
    const Floats x = hn::LoadU(kF32, from);
    hn::StoreU(op().form == GeluOp::Form::kTanh ? gelu_by_tanh(x) : gelu_by_erf(x), kF32, to);
  }
};

std::unique_ptr<OpKernel> make_gelu(const Context& context, const OpProblem& problem) {
  return std::make_unique<GeluKernel>(context, problem);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<OpKernel> load_gelu(const Context& context, const OpProblem& problem) {
  decltype(&load_gelu) const make = NYBBLE_FOR_TARGET(context.simd.target, make_gelu);
  return make(context, problem);
}

}  // namespace nybble::cpu
#endif
