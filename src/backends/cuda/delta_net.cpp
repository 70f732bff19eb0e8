#include "ops/delta_net.h"

#include "backends/cuda/context.h"
#include "backends/cuda/loaders.h"

namespace nybble::cuda {
namespace {

class DeltaNetKernel : public OpKernel {
 public:
  DeltaNetKernel(Context& context, const DeltaNet& net)
      : context_(context),
        taps_(copy_to_device(net.conv.weights, context.queue.stream)),
        rates_(copy_to_device(net.rule.constants(), context.queue.stream)),
        norm_weight_(copy_to_device(net.norm.constants(), context.queue.stream)),
        constant_{.key_heads = net.rule.heads.key_heads,
                  .value_heads = net.rule.heads.value_heads,
                  .taps = taps_.as<float4>(),
                  .rates = rates_.as<float>(),
                  .norm_weight = norm_weight_.as<float>(),
                  .length_epsilon = GatedDeltaRuleOp::kEpsilon,
                  .norm_epsilon = net.norm.norm.epsilon,
                  .has_sigmoid = net.has_sigmoid} {
    if (context.queue.batch_invariant) return;
    const size_t rows = context.options.limits.rows;
    context.delta_mixed.reserve(sizeof(uint16_t) * rows * net.conv.channels());
    context.delta_records.reserve(sizeof(DeltaRecord) * rows * constant_.value_heads);
  }

  void allocate_state(int slots) override {
    state_ = DeviceBuffer(sizeof(float) * slots * constant_.value_heads * kDeltaHeadFloats);
    constant_.state = state_.as<float>();
  }

  // A step that a graph replays has no chunks.
  void apply(const OpCall& call) override {
    DeltaNetArgs args = constant_;
    args.step = context_.delta_step;
    args.rows = call.rows;
    args.qkv = call.inputs[0];
    args.gates = call.inputs[1];
    args.norm_gates = call.inputs[2];
    args.output = call.output;
    args.mixed = {context_.delta_mixed.as<void>(), Element::kBF16, args.qkv.columns, args.qkv.columns};
    args.records = context_.delta_records.as<DeltaRecord>();
    if (args.step.run_count < args.step.sequences) check(launch_delta_steps(context_.queue, args));
    if (args.step.run_count > 0) check(launch_delta_chunks(context_.queue, args));
  }

 private:
  Context& context_;
  DeviceBuffer taps_;
  DeviceBuffer rates_;
  DeviceBuffer norm_weight_;
  DeviceBuffer state_;
  DeltaNetArgs constant_;
};

}  // namespace

std::unique_ptr<OpKernel> load_delta_net(Backend& backend, const OpProblem& problem) {
  return std::make_unique<DeltaNetKernel>(context_for_loading(backend), DeltaNet(problem));
}

}  // namespace nybble::cuda
