#include "models/mixture.h"

#include <fmt/core.h>

#include <numeric>

#include "checkpoint/config.h"
#include "models/decoder.h"

namespace nybble {
namespace {

struct ExpertShare {
  Range experts;
  Range width;

  bool empty() const { return experts.size() == 0 || width.size() == 0; }
};

// Experts that cannot be cut stay whole, as if that had been asked for.
ExpertShare share_experts(const Placement& placement, const std::vector<MlpParts>& experts) {
  const int count = static_cast<int>(experts.size());
  const int width = experts.front().width();
  int64_t unit = 1;
  for (const MlpParts& expert : experts)
    unit = std::min<int64_t>(std::lcm(unit, cut_unit(expert.down).value_or(width)), width);
  if (placement.whole_experts || unit == width) return {placement.rank.share(count), {0, width}};
  return {{0, count}, placement.rank.share(width, static_cast<int>(unit))};
}

// A rank's part of the routed experts.
class Experts {
 public:
  Experts(Model& model, const Mixture& mixture, const ExpertShare& share)
      : scores_(model, {mixture.router}, {.norm = mixture.norm, .role = LinearSlot::Role::kRouter}),
        router_(model.routers.emplace_back(RouterSlot{mixture.router.module, mixture.routing})),
        gate_up_(model, members(mixture, share, [&](const MlpParts& parts) { return parts.gate_and_up(share.width); }),
                 share.width.size(), mixture.norm, mixture.gating, mixture.routing),
        down_(model,
              members(mixture, share,
                      [&](const MlpParts& parts) { return std::vector{parts.down.with_columns(share.width)}; }),
              {.role = LinearSlot::Role::kExperts, .routing = mixture.routing}),
        has_all_(share.experts.size() == mixture.routing.experts) {
    model.workspace.reserve(Workspace::kWide, mixture.routing.experts);
    model.workspace.reserve(Workspace::kSpare, mixture.router.inputs(), mixture.routing.top_k);
  }

  // Leaves the outputs of all pairs in kSpare.
  void compute(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const {
    const Matrix logits = workspace.matrix(Workspace::kWide, router_.routing.experts);
    const Matrix outputs = workspace.matrix(Workspace::kSpare, residual.columns);
    if (!has_all_) backend.clear(outputs, rows * router_.routing.top_k);
    scores_.apply(residual, logits, rows);
    router_.kernel->route(logits, rows);
    down_.apply(gate_up_.apply(backend, workspace, residual, rows), outputs, rows);
  }

  void add_outputs(const Workspace& workspace, const Matrix& residual, int rows) const {
    router_.kernel->combine(workspace.matrix(Workspace::kSpare, residual.columns), residual, rows);
  }

 private:
  static std::vector<std::vector<Part>> members(const Mixture& mixture, const ExpertShare& share,
                                                FunctionRef<std::vector<Part>(const MlpParts&)> parts_of) {
    std::vector<std::vector<Part>> all(mixture.experts.size());
    for (int i = share.experts.begin; i < share.experts.end; ++i) all[i] = parts_of(mixture.experts[i]);
    return all;
  }

  Projection scores_;
  const RouterSlot& router_;
  GatedProjection gate_up_;
  Projection down_;
  bool has_all_;
};

class MixtureBlock : public Block {
 public:
  MixtureBlock(Model& model, const Mixture& mixture) : leads_(model.placement.rank.leads()) {
    const size_t first_slot = model.linears.size();
    if (const ExpertShare share = share_experts(model.placement, mixture.experts); !share.empty())
      experts_.emplace(model, mixture, share);
    if (experts_ && model.offloaded_bytes < model.placement.offload_bytes) offload(model, first_slot);
    if (mixture.shared) shared_.emplace(model, *mixture.shared, mixture.norm, mixture.gating);
  }

  void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const override {
    if (experts_ && host_ != nullptr) return apply_with_host(*experts_, backend, workspace, residual, rows);
    if (experts_) experts_->compute(backend, workspace, residual, rows);
    start_term(backend, workspace, residual, rows);
    if (experts_) experts_->add_outputs(workspace, residual, rows);
  }

 private:
  void offload(Model& model, size_t first_slot) {
    host_ = &model.host;
    model.routers.back().offloaded = true;
    for (size_t i = first_slot; i < model.linears.size(); ++i) {
      LinearSlot& slot = model.linears[i];
      const LinearProblem& problem = slot.bank.problem();
      slot.offloaded = true;
      model.offloaded_bytes +=
          slot.bank.present().size() * problem.scheme.weights.packed_bytes(problem.outputs, problem.inputs);
    }
  }

  // This is the last to read the residual stream and the first to change it.
  void start_term(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const {
    if (shared_) return shared_->apply(backend, workspace, residual, rows);
    if (!leads_) backend.clear(residual, rows);
  }

  // The device runs the shared MLP while the host runs the experts.
  void apply_with_host(const Experts& experts, Backend& backend, const Workspace& workspace, const Matrix& residual,
                       int rows) const {
    const std::span<float> values(host_->in_transit.data(), size_t{1} * rows * residual.columns);
    const auto move = [&](Backend& source, const Matrix& from, Backend& target, const Matrix& to) {
      source.download(from, values);
      target.upload(values, to);
    };
    Backend& host = *host_->backend;
    move(backend, residual, host, host_->residual);
    start_term(backend, workspace, residual, rows);
    experts.compute(host, host_->workspace, host_->residual, rows);
    if (shared_ || !leads_) move(backend, residual, host, host_->residual);
    experts.add_outputs(host_->workspace, host_->residual, rows);
    move(host, host_->residual, backend, residual);
  }

  bool leads_;
  std::optional<Experts> experts_;
  std::optional<GatedMlp> shared_;
  HostSide* host_ = nullptr;
};

}  // namespace

std::unique_ptr<Block> make_mixture_block(Model& model, const Mixture& mixture) {
  return std::make_unique<MixtureBlock>(model, mixture);
}

RoutingRule Decoder::read_routing() const {
  const int experts = read_size(config()["n_routed_experts"] | config()["num_experts"] | config()["num_local_experts"],
                                0, kMostExperts);
  return {experts, read_size(config()["num_experts_per_tok"] | config()["experts_per_token"], 0,
                             std::min(experts, kMostChoices))};
}

void Decoder::add_mixture(int layer, const MixtureStyle& style) {
  const int hidden = stack_->hidden_size;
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
  stack_->blocks.push_back(make_mixture_block(model_, mixture));
}

}  // namespace nybble
