#include "backends/cuda/context.h"
#include "backends/cuda/lora_launches.h"
#include "backends/cuda/op_rows.h"
#include "ops/lora_expand/lora_expand.h"
#include "ops/op_chain.h"

namespace nybble::cuda {
namespace {

class LoraKernel : public OpKernel {
 public:
  LoraKernel(Context& context, const OpProblem& problem) : context_(context), layer_(op_of<LoraOp>(problem).layer) {
    const auto* expand = dynamic_cast<const LoraExpandOp*>(problem.op.get());
    if (expand == nullptr) return;
    LoraExpansion& expansion = expansion_.emplace(LoraExpansion{.gating = expand->gating().value_or(Gating{})});
    if (layer_->norm) {
      expansion.share = 1.0F / static_cast<float>(layer_->inputs);
      expansion.epsilon = layer_->norm->epsilon;
    }
    for (int part = 0, end = 0; part < kMaxLoraParts; ++part)
      expansion.part_ends[part] = end += part < std::ssize(layer_->parts) ? layer_->parts[part].outputs : 0;
  }

  void allocate_state(int /*slots*/) override {}

  void apply(const OpCall& call) override {
    const int tiles = lora_tiles(call.rows, layer_->slots);
    if (tiles == 0) return;
    // The outputs' tiles follow the rows of the outputs, and the tokens' tiles end where the sequences start.
    const int first = layer_->of_outputs ? call.rows : context_.portable_step.sequences_at() - kLoraTileWords * tiles;
    const LoraArgs args{.tiles = context_.portable_words + first,
                        .tile_count = tiles,
                        .rank = layer_->rank,
                        .sums = layer_->sums(),
                        .terms = layer_->terms(),
                        .table = call.inputs.back(),
                        .shrunk = expansion_ ? call.inputs.front() : call.output};
    if (!expansion_) return check(launch_lora_shrink(context_.queue, args, call.inputs.front()));
    expansion_->before = call.inputs.size() > 2 ? call.inputs[1] : call.output;
    expansion_->output = call.output;
    check(launch_lora_expand(context_.queue, args, *expansion_));
  }

 private:
  Context& context_;
  std::shared_ptr<const LoraLayer> layer_;
  std::optional<LoraExpansion> expansion_;  // or it is the shrink
};

}  // namespace

std::unique_ptr<OpKernel> load_lora(Backend& backend, const OpProblem& problem) {
  return std::make_unique<LoraKernel>(context_for_loading(backend), problem);
}

}  // namespace nybble::cuda
