#include "ops/hyper_write/hyper_write.h"

#include "backends/cuda/context.h"
#include "backends/cuda/hyper_launches.h"
#include "backends/cuda/op_rows.h"
#include "ops/op_chain.h"

namespace nybble::cuda {
namespace {

class HyperWriteKernel : public OpKernel {
 public:
  HyperWriteKernel(Context& context, const HyperWriteOp& op)
      : context_(context),
        biases_(copy_to_device(op.biases, context.queue.stream)),
        args_{biases_.as<float>(), op.post_scale, op.matrix_scale, op.rounds, op.epsilon} {}

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    args_.result = call.inputs[0];
    args_.logits = call.inputs[1];
    args_.streams = call.output;
    check(launch_hyper_write(context_.queue, args_, call.rows));
  }

 private:
  Context& context_;
  DeviceBuffer biases_;
  HyperWriteArgs args_;
};

}  // namespace

std::unique_ptr<OpKernel> load_hyper_write(Backend& backend, const OpProblem& problem) {
  return std::make_unique<HyperWriteKernel>(context_for_loading(backend), op_of<HyperWriteOp>(problem));
}

}  // namespace nybble::cuda
