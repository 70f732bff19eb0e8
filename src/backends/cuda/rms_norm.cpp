#include "ops/rms_norm/rms_norm.h"

#include "backends/cuda/context.h"
#include "backends/cuda/loaders.h"
#include "backends/cuda/norm_launches.h"

namespace nybble::cuda {
namespace {

class NormKernel : public OpKernel {
 public:
  NormKernel(Context& context, const RmsNormOp& op)
      : context_(context),
        weights_(copy_to_device(op.norm.weight, context.queue.stream)),
        args_{{}, {}, weights_.as<float>(), op.size(), op.norm.epsilon, op.adds, op.sum_factor} {}

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    args_.input = call.inputs[0];
    args_.output = call.output;
    check(launch_rms_norm(context_.queue, args_, call.rows));
  }

 private:
  Context& context_;
  DeviceBuffer weights_;
  NormArgs args_;
};

}  // namespace

std::unique_ptr<OpKernel> load_rms_norm(Backend& backend, const OpProblem& problem) {
  return std::make_unique<NormKernel>(context_for_loading(backend), dynamic_cast<const RmsNormOp&>(*problem.op));
}

}  // namespace nybble::cuda
