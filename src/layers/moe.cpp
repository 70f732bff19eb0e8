#include "layers/moe.h"

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/add/add.h"
#include "ops/device_ops.h"
#include "ops/gate/gate.h"

namespace nybble {

void add_moe(Program& program, const std::string& module, const MoeParts& parts, const View& input, const View& sum) {
  constexpr Run kChannel = {Run::Per::kUnit, 1};
  const Routing& routing = parts.routing;
  const int axis = program.add_axis({ShardAxis::Kind::kExperts, parts.experts.front().width(), routing.experts});
  const auto of_pairs = [&](View view) {
    program.set_rows_each(view, routing.top_k);
    return view;
  };
  std::vector<Part> scorers = {parts.router};
  if (parts.shared_gate) scorers.push_back(*parts.shared_gate);
  const View logits =
      program.add_value("router logits", ValueType::kFloat32, routing.experts + (parts.shared_gate ? 1 : 0));
  const View routes = program.add_value("routes", ValueType::kRoutes, 0);
  const View both = of_pairs(program.add_sharded("gate and up", axis, {kChannel, kChannel}));
  const View gated = of_pairs(program.add_sharded("gated", axis, {kChannel}));
  const View outputs = of_pairs(program.add_value("experts' outputs", ValueType::kActivation, sum.size()));
  std::vector<std::vector<Part>> gate_up;
  std::vector<std::vector<Part>> down;
  for (const MlpParts& expert : parts.experts) {
    gate_up.push_back({expert.gate, expert.up});
    down.push_back({expert.down});
  }

  const auto add = [&](auto op, std::vector<View> inputs, const View& output) {
    program.add(std::move(op), std::move(inputs), output, module);
    program.nodes.back().is_of_experts = true;
  };
  add(GemmOp(std::move(scorers), GemmRole::kRouter), {parts.router_input.value_or(input)}, logits);
  add(RouteOp(routing), {logits.slice({0, routing.experts})}, routes);
  add(GemmOp(std::move(gate_up), routing), {input, routes}, both);
  add(GateOp(parts.gating), {both}, gated);
  add(GemmOp(std::move(down), routing), {gated, routes}, outputs);
  // Before the sum changes, so that the shared expert's GEMM can take in a norm of it too.
  if (parts.shared) {
    std::vector<View> term = {add_mlp(program, module, *parts.shared, parts.gating, input)};
    if (parts.shared_gate) term.push_back(logits.slice({routing.experts, logits.size()}));
    program.add(AddOp(), std::move(term), sum, module);
  }
  add(CombineOp(), {outputs, routes}, sum);
}

RoutingRule Decoder::read_routing() const {
  const int experts =
      read_size(config()["n_routed_experts"] | config()["num_experts"] | config()["num_local_experts"], 0, kMaxExperts);
  return {experts,
          read_size(config()["num_experts_per_tok"] | config()["experts_per_token"] | config()["top_k_experts"], 0,
                    std::min(experts, kMaxChoices))};
}

MoeStyle Decoder::deepseek_moe(Scoring scoring) const {
  const bool is_sigmoid = scoring == Scoring::kSigmoid;
  require_keyword(config()["scoring_func"], is_sigmoid ? "sigmoid" : "softmax");
  require_keyword(config()["topk_method"], is_sigmoid ? "noaux_tc" : "greedy");
  RoutingRule rule = read_routing();
  rule.scoring = scoring;
  rule.renormalizes = is_not_turned_off(config(), "norm_topk_prob");
  rule.factor = read_positive(config()["routed_scaling_factor"], 1);
  rule.groups = read_size(config()["n_group"], 1, kMaxChoices);
  rule.kept_groups = read_size(config()["topk_group"], std::min(4, rule.groups), rule.groups);
  if (rule.kept_groups != rule.groups) {
    if (rule.experts % rule.groups != 0 || rule.experts == rule.groups)
      config()["n_group"].reject(fmt::format("must divide the {} experts into groups of two or more", rule.experts));
    if (rule.experts / rule.groups * rule.kept_groups < rule.top_k)
      config()["topk_group"].reject("leaves fewer experts than a token chooses");
  }
  const int width = read_size(config()["moe_intermediate_size"]);
  const Setting shared = config()["n_shared_experts"];
  return {rule, width, shared.value_or(1) == 0 ? 0 : read_size(shared, 1, 64) * width, {silu()}, is_sigmoid};
}

std::vector<MlpParts> Decoder::read_experts(const std::string& name, const MoeStyle& style) {
  const int hidden = stack_->hidden_size;
  const int count = style.routing.experts;
  StackedExperts stack{.parent = name,
                       .count = count,
                       .layers = {{{"gate_up_proj", 2 * style.width, hidden}}, {{"down_proj", hidden, style.width}}},
                       .biased = style.mlp.biased,
                       .transposed = style.mlp.layout == MlpLayout::kInterleaved};
  MlpStyle each = style.mlp;
  // Granite gives its own names to the stacks alone, which stand beside the router.
  if (each.layout == MlpLayout::kInputAndOutput) {
    const std::string parent = name.substr(0, name.rfind('.'));
    stack.layers[0].other_name = parent + ".input_linear";
    stack.layers[1].other_name = parent + ".output_linear";
    each.layout = MlpLayout::kApart;
  }
  checkpoint_.unstack(stack);
  std::vector<MlpParts> experts;
  experts.reserve(count);
  for (int expert = 0; expert < count; ++expert)
    experts.push_back(read_mlp(fmt::format("{}.{}", name, expert), style.width, each));
  return experts;
}

void Decoder::add_moe(int layer, const MoeStyle& style) {
  const int hidden = stack_->hidden_size;
  const int experts = style.routing.experts;
  const std::string name = checkpoint_.first_stored({name_in(layer, style.module), name_in(layer, "mlp")});
  const Module router{checkpoint_.first_stored({name + "." + style.router, name + ".router"}), experts, hidden};
  const View input = normed(residual(), name_in(layer, "post_attention_layernorm"));
  MoeParts parts{.router = with_bias(router, checkpoint_.router(router), style.mlp.biased),
                 .routing = {style.routing},
                 .gating = style.mlp.gating};
  if (style.choice_bias) {
    const std::string bias =
        checkpoint_.first_stored({router.name + ".e_score_correction_bias", name + ".e_score_correction_bias"});
    parts.routing.choice_bias = checkpoint_.vector(bias, experts, 0);
  }
  parts.experts = read_experts(name + ".experts", style);
  if (style.shared_width > 0) {
    const std::string usual = name + (style.gates_shared ? ".shared_expert" : ".shared_experts");
    const std::string shared = style.shared.empty() ? usual : name_in(layer, style.shared);
    parts.shared = read_mlp(shared, style.shared_width, style.mlp);
    const Module gate{shared + "_gate", 1, hidden};
    if (style.gates_shared) parts.shared_gate = with_bias(gate, checkpoint_.router(gate), false);
  }
  nybble::add_moe(program_, name, parts, input, residual());
}

}  // namespace nybble
