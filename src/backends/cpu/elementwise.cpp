// Nemotron's squared ReLU and the gated read of Qwen3.8-Flash-Next's streams. A task takes a row. The references'
// branches and exponentials would show in a prompt's time, and here memory bounds both.

#include "backends/cpu/op_kernels.h"
#include "ops/gated_read/gated_read.h"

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

void square_positives(const OpCall& call, int row) {
  for (int i = 0; i < call.output.columns; i += kLanes) {
    const Floats x = hn::LoadU(kF32, call.inputs[0].row<float>(row) + i);
    hn::StoreU(hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kF32)), hn::Mul(x, x)), kF32, call.output.row<float>(row) + i);
  }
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

void apply_to_row(bool reads_streams, const OpCall& call, int row) {
  (reads_streams ? read_gated_streams : square_positives)(call, row);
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
      : pool_(context.backend.pool()),
        apply_to_row_(NYBBLE_FOR_TARGET(context.simd.target, apply_to_row)),
        reads_streams_(dynamic_cast<const GatedReadOp*>(&op) != nullptr) {}

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    pool_.run(call.rows, [&](int row, int) { apply_to_row_(reads_streams_, call, row); });
  }

 private:
  ThreadPool& pool_;
  void (*apply_to_row_)(bool, const OpCall&, int);
  bool reads_streams_;
};

}  // namespace

std::unique_ptr<OpKernel> load_elementwise(const Context& context, const OpProblem& problem) {
  return std::make_unique<ElementwiseKernel>(context, *problem.op);
}

}  // namespace nybble::cpu
#endif
