#include "ops/softplus_choice/softplus_choice.h"

#include "backends/cuda/choice_launches.h"
#include "backends/cuda/context.h"
#include "backends/cuda/op_rows.h"
#include "ops/op_chain.h"

namespace nybble::cuda {
namespace {

class SoftplusChoiceKernel : public OpKernel {
 public:
  SoftplusChoiceKernel(Context& context, const SoftplusChoiceOp& op)
      : context_(context),
        biases_(copy_to_device(op.biases, context.queue.stream)),
        args_{biases_.as<float>(), op.top_k, SoftplusChoiceOp::kNotChosen, SoftplusChoiceOp::kLeastChosen} {}

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    args_.logits = call.inputs[0];
    args_.output = call.output;
    check(launch_softplus_choice(context_.queue, args_, call.rows));
  }

 private:
  Context& context_;
  DeviceBuffer biases_;
  SoftplusChoiceArgs args_;
};

}  // namespace

std::unique_ptr<OpKernel> load_softplus_choice(Backend& backend, const OpProblem& problem) {
  return std::make_unique<SoftplusChoiceKernel>(context_for_loading(backend), op_of<SoftplusChoiceOp>(problem));
}

}  // namespace nybble::cuda
