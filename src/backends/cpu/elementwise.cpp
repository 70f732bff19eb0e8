// GELU, Nemotron's squared ReLU and the gated read of Qwen3.8-Flash-Next's streams. A task takes a row. The references'
// branches and exponentials would show in a prompt's time, and here memory bounds all three.

#include <algorithm>
#include <array>

#include "backends/cpu/op_kernels.h"
#include "ops/gated_read/gated_read.h"
#include "ops/gelu/gelu.h"

#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/elementwise.cpp"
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

enum class Activation { kGeluByTanh, kGeluByErf, kSquaredRelu };

HWY_INLINE Floats square_positives(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kF32)), hn::Mul(x, x)); }

HWY_INLINE Floats activate(Activation activation, Floats x) {
  if (activation == Activation::kSquaredRelu) return square_positives(x);
  return activation == Activation::kGeluByTanh ? gelu_by_tanh(x) : gelu_by_erf(x);
}

template <Activation kActivation>
void activate_row(const OpCall& call, int row) {
  const float* from = call.inputs[0].row<float>(row);
  float* to = call.output.row<float>(row);
  const int whole = call.output.columns / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) hn::StoreU(activate(kActivation, hn::LoadU(kF32, from + i)), kF32, to + i);
  std::array<float, kLanes> last{};
  std::copy(from + whole, from + call.output.columns, last.data());
  hn::StoreU(activate(kActivation, hn::LoadU(kF32, last.data())), kF32, last.data());
  std::copy_n(last.data(), call.output.columns - whole, to + whole);
}

void read_gated_streams(const OpCall& call, int row) {
  const int size = call.output.columns;
  for (int column = 0; column < size; column += kLanes) {
    Floats sum = hn::Zero(kF32);
    for (int i = column; i < kStreams * size; i += size) {
      sum = hn::Add(sum, sigmoid(hn::LoadU(kF32, call.inputs[1].row<float>(row) + i),
                                 hn::LoadU(kF32, call.inputs[0].row<float>(row) + i)));
    }
    hn::StoreU(hn::Mul(sum, hn::Set(kF32, 1.0F / kStreams)), kF32, call.output.row<float>(row) + column);
  }
}

auto row_function(const PortableOp& op) {
  using enum Activation;
  if (const auto* gelu = dynamic_cast<const GeluOp*>(&op))
    return gelu->form == GeluOp::Form::kTanh ? &activate_row<kGeluByTanh> : &activate_row<kGeluByErf>;
  return dynamic_cast<const GatedReadOp*>(&op) != nullptr ? &read_gated_streams : &activate_row<kSquaredRelu>;
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {
namespace {

class ElementwiseKernel final : public OpKernel {
 public:
  ElementwiseKernel(const Context& context, const PortableOp& op)
      : pool_(context.backend.pool()), apply_to_row_((NYBBLE_FOR_TARGET(context.simd.target, row_function))(op)) {}

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    pool_.run(call.rows, [&](int row, int) { apply_to_row_(call, row); });
  }

 private:
  ThreadPool& pool_;
  void (*apply_to_row_)(const OpCall&, int);
};

}  // namespace

std::unique_ptr<OpKernel> load_elementwise(const Context& context, const OpProblem& problem) {
  return std::make_unique<ElementwiseKernel>(context, *problem.op);
}

}  // namespace nybble::cpu
#endif
