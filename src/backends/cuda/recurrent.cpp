// The host's side of the kernels for Mamba-2 and Kimi delta attention.

#include "backends/cuda/context.h"
#include "backends/cuda/op_rows.h"
#include "backends/cuda/recurrent_launches.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/kimi_delta_rule/kimi_delta_rule.h"
#include "ops/op_chain.h"
#include "ops/selective_scan/selective_scan.h"

namespace nybble::cuda {
namespace {

class RecurrentKernel : public OpKernel {
 public:
  // `args` has the numbers of the op after the convolution.
  RecurrentKernel(Context& context, const OpProblem& problem, const RecurrentArgs& args, bool is_mamba)
      : context_(context),
        is_mamba_(is_mamba),
        taps_(copy_to_device(op_of<CausalConvOp>(problem).weights, context.queue.stream)),
        conv_biases_(copy_to_device(op_of<CausalConvOp>(problem).biases, context.queue.stream)),
        constants_(copy_to_device(op_of<PortableOp>(problem, 1).constants(), context.queue.stream)),
        args_(args) {
    args_.units = problem.output.columns / kUnitValues;
    args_.taps = taps_.as<float4>();
    args_.conv_biases = conv_biases_.as<float>();
    args_.constants = constants_.as<float>();
  }

  void allocate_state(int slots) override {
    state_ = DeviceBuffer(sizeof(float) * slots * args_.units * kUnitFloats);
    args_.state = state_.as<float>();
  }

  // A step that a graph replays has no chunks.
  void apply(const OpCall& call) override {
    const DeltaStep& step = args_.step = context_.delta_step;
    args_.input = call.inputs[0];
    args_.gates = call.inputs[is_mamba_ ? 2 : 1];
    args_.of_heads = call.inputs[is_mamba_ ? 1 : 2];
    args_.output = call.output;
    if (step.run_count < step.sequences)
      check((is_mamba_ ? launch_mamba_steps : launch_kimi_steps)(context_.queue, args_, call.rows));
    if (step.run_count > 0) check((is_mamba_ ? launch_mamba_chunks : launch_kimi_chunks)(context_.queue, args_));
  }

 private:
  Context& context_;
  bool is_mamba_;
  DeviceBuffer taps_;
  DeviceBuffer conv_biases_;
  DeviceBuffer constants_;
  DeviceBuffer state_;
  RecurrentArgs args_;
};

}  // namespace

std::unique_ptr<OpKernel> load_mamba(Backend& backend, const OpProblem& problem) {
  const auto& scan = op_of<SelectiveScanOp>(problem, 1);
  const ScanShape& shape = scan.shape;
  const RecurrentArgs args = {.units_of_head = shape.head_dim / kUnitValues,
                              .units_of_group = shape.channels() / shape.groups / kUnitValues,
                              .keys_at = shape.channels(),
                              .queries_at = shape.channels() + shape.groups * kUnitKeys,
                              .least = scan.limits.least,
                              .most = scan.limits.most};
  return std::make_unique<RecurrentKernel>(context_for_loading(backend), problem, args, true);
}

std::unique_ptr<OpKernel> load_kimi_delta(Backend& backend, const OpProblem& problem) {
  const RecurrentArgs args = {.units_of_head = kUnitKeys / kUnitValues,
                              .units_of_group = kUnitKeys / kUnitValues,
                              .keys_at = problem.output.columns,
                              .values_at = 2 * problem.output.columns,
                              .least = op_of<KimiDeltaRuleOp>(problem, 1).least,
                              .epsilon = KimiDeltaRuleOp::kEpsilon};
  return std::make_unique<RecurrentKernel>(context_for_loading(backend), problem, args, false);
}

}  // namespace nybble::cuda
