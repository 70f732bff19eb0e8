#include "ops/rms_norm/rms_norm.h"

#include "backends/cuda/context.h"
#include "backends/cuda/loaders.h"
#include "backends/cuda/norm_launches.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"

namespace nybble::cuda {
namespace {

class NormKernel : public OpKernel {
 public:
  NormKernel(Context& context, const std::vector<float>& weights, const NormArgs& args)
      : context_(context), weights_(copy_to_device(weights, context.queue.stream)), args_(args) {
    args_.weights = weights_.as<float>();
  }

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
  Context& context = context_for_loading(backend);
  if (const auto* grouped = dynamic_cast<const GroupedRmsNormOp*>(problem.op.get())) {
    const int size = grouped->groups.front().columns;
    return std::make_unique<NormKernel>(context, grouped->weights,
                                        NormArgs{.size = size, .epsilon = grouped->epsilon, .weight_stride = size});
  }
  const auto& op = dynamic_cast<const RmsNormOp&>(*problem.op);
  return std::make_unique<NormKernel>(
      context, op.norm.weight,
      NormArgs{.size = op.size(), .epsilon = op.norm.epsilon, .adds = op.adds, .sum_factor = op.sum_factor});
}

}  // namespace nybble::cuda
