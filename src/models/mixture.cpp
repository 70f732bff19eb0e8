#include "models/mixture.h"

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "models/decoder.h"

namespace nybble {
namespace {

class MixtureBlock : public Block {
 public:
  MixtureBlock(Model& model, const Mixture& mixture)
      : scores_(model, {mixture.router}, {.norm = mixture.norm, .role = LinearSlot::Role::kRouter}),
        router_(model.routers.emplace_back(RouterSlot{mixture.router.module, mixture.routing})),
        experts_(model, mixture.experts, mixture.norm, mixture.gating, mixture.routing) {
    if (mixture.shared) shared_.emplace(model, std::vector{*mixture.shared}, mixture.norm, mixture.gating);
    model.workspace.reserve(Workspace::kWide, mixture.routing.experts);
    model.workspace.reserve(Workspace::kSpare, model.hidden_size, mixture.routing.top_k);
  }

  // The shared MLP is the last to read the residual stream and the first to change it.
  void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const override {
    const Matrix logits = workspace.matrix(Workspace::kWide, router_.routing.experts);
    const Matrix outputs = workspace.matrix(Workspace::kSpare, residual.columns);
    scores_.apply(residual, logits, rows);
    router_.kernel->route(logits, rows);
    experts_.apply(backend, workspace, residual, outputs, rows);
    if (shared_) shared_->apply(backend, workspace, residual, residual, rows);
    router_.kernel->combine(outputs, residual, rows);
  }

 private:
  Projection scores_;
  const RouterSlot& router_;
  GatedMlp experts_;
  std::optional<GatedMlp> shared_;
};

}  // namespace

void add_mixture_block(Model& model, const Mixture& mixture) {
  model.blocks.push_back(std::make_unique<MixtureBlock>(model, mixture));
}

RoutingRule Decoder::read_routing() const {
  const int experts = read_size(config()["n_routed_experts"] | config()["num_experts"] | config()["num_local_experts"],
                                0, kMostExperts);
  return {experts, read_size(config()["num_experts_per_tok"] | config()["experts_per_token"], 0,
                             std::min(experts, kMostChoices))};
}

void Decoder::add_mixture(int layer, const MixtureStyle& style) {
  const int hidden = model_->hidden_size;
  const int experts = style.routing.experts;
  const std::string name = checkpoint_.first_stored({name_in(layer, style.module), name_in(layer, "mlp")});
  const Module router{fmt::format("{}.{}", name, style.router), experts, hidden};
  Mixture mixture{.norm = read_norm(name_in(layer, "post_attention_layernorm"), hidden),
                  .router = with_bias(router, checkpoint_.router(router), style.mlp.biased),
                  .routing = {style.routing},
                  .gating = style.mlp.gating};
  if (style.choice_bias) {
    const std::string bias =
        checkpoint_.first_stored({router.name + ".e_score_correction_bias", name + ".e_score_correction_bias"});
    mixture.routing.choice_bias = checkpoint_.vector(bias, experts, 0);
  }
  for (const Module& stacked :
       {Module{"gate_up_proj", 2 * style.width, hidden}, Module{"down_proj", hidden, style.width}}) {
    checkpoint_.unstack({name + ".experts", experts, stacked, style.mlp.biased, style.mlp.interleaved});
  }
  for (int expert = 0; expert < experts; ++expert) {
    mixture.experts.push_back(read_mlp(fmt::format("{}.experts.{}", name, expert), style.width, style.mlp));
  }
  if (style.shared_width > 0) mixture.shared = read_mlp(name + ".shared_experts", style.shared_width, style.mlp);
  add_mixture_block(*model_, mixture);
}

}  // namespace nybble
