#include "layers/moe.h"

#include <fmt/core.h>

#include <utility>

#include "base/error.h"
#include "checkpoint/config.h"
#include "formats/derived_weights.h"
#include "layers/decoder.h"
#include "ops/add/add.h"
#include "ops/clear/clear.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/gate/gate.h"
#include "ops/router_gate/router_gate.h"
#include "ops/squared_relu/squared_relu.h"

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
  const View both = of_pairs(program.add_sharded("gate and up", axis, parts.experts.front().first_runs()));
  const View gated = of_pairs(program.add_sharded("gated", axis, {kChannel}));
  const View outputs = of_pairs(program.add_value("experts' outputs", ValueType::kActivation, sum.size()));
  std::vector<std::vector<Part>> gate_up;
  std::vector<std::vector<Part>> down;
  for (const MlpParts& expert : parts.experts) {
    gate_up.push_back(expert.first());
    down.push_back({expert.down});
  }

  const auto add = [&](auto op, std::vector<View> inputs, const View& output) {
    program.add(std::move(op), std::move(inputs), output, module);
    program.nodes.back().is_of_experts = true;
  };
  add(GemmOp(std::move(scorers), GemmRole::kRouter), {parts.router_input.value_or(input)}, logits);
  View routed = input;
  if (parts.weights_input) {
    routed = program.add_value("weighted input", ValueType::kActivation, input.size());
    add(RouterGateOp(), {input, logits.slice({0, routing.experts})}, routed);
  }
  View scores = logits.slice({0, routing.experts});
  if (parts.choice) {
    std::vector<View> inputs = {std::exchange(scores, program.add_value("scores", ValueType::kFloat32, scores.size()))};
    if (parts.listed_experts) inputs.push_back(*parts.listed_experts);
    add(*parts.choice, std::move(inputs), scores);
  }
  add(RouteOp(routing), {scores}, routes);
  add(GemmOp(std::move(gate_up), routing), {routed, routes}, both);
  if (parts.experts.front().gate) {
    add(GateOp(parts.gating), {both}, gated);
  } else {
    add(SquaredReluOp(), {both}, gated);
  }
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
    if (!is_sigmoid) config()["n_group"].reject("must equal topk_group, since only sigmoid scores are chosen by group");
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
  const int hidden = style.mlp.hidden_size > 0 ? style.mlp.hidden_size : stack_->hidden_size;
  const int count = style.routing.experts;
  StackedExperts stack{.parent = name,
                       .count = count,
                       .layers = {{{"gate_up_proj", 2 * style.width, hidden}}, {{"down_proj", hidden, style.width}}},
                       .biased = style.mlp.biased,
                       .transposed = style.mlp.layout == MlpLayout::kInterleaved};
  if (style.mlp.layout == MlpLayout::kUngated) stack.layers[0].each = {"up_proj", style.width, hidden};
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
  add_experts(layer, style, normed(residual(), name_in(layer, "post_attention_layernorm")));
}

void Decoder::add_mlp_or_moe(int layer, const MoeStyle& style, const Setting& types, int first_sparse, int period) {
  const Setting type = layer < layers() ? of_layer(types, layer) : Setting();
  if (type ? is_one_of(type, {"dense"}, {"sparse"}) : layer < first_sparse || layer % period != 0)
    return add_mlp(layer, read_size(config()["intermediate_size"]), style.mlp);
  add_moe(layer, style);
}

// The router and the shared expert still read the whole input.
void Decoder::add_latent_experts(const std::string& name, MoeParts parts, const View& input) {
  const int width = parts.experts.front().up.inputs();
  const View latent = program_.add_value("experts' input", ValueType::kActivation, width);
  const View latent_sum = program_.add_value("experts' sum", ValueType::kFloat32, width);
  const View rounded = program_.add_value("experts' sum", ValueType::kActivation, width);
  const std::optional<MlpParts> shared = std::exchange(parts.shared, std::nullopt);
  parts.router_input = input;
  project_split(read_part({name + ".fc1_latent_proj", width, input.size()}, false), GemmRole::kBlock, input, latent);
  program_.add(ClearOp(), {}, latent_sum, name);
  program_.nodes.back().is_of_experts = true;
  nybble::add_moe(program_, name, parts, latent, latent_sum);
  program_.add(CopyOp(), {latent_sum}, rounded, name);
  add_to_residual(project(read_output({name + ".fc2_latent_proj", input.size(), width}, false), rounded));
  if (shared) add_to_residual(nybble::add_mlp(program_, name, *shared, parts.gating, input));
}

void Decoder::add_experts(int layer, const MoeStyle& style, const View& input) {
  const int hidden = stack_->hidden_size;
  const int experts = style.routing.experts;
  const std::string name = checkpoint_.first_stored({name_in(layer, style.module), name_in(layer, "mlp")});
  const Module router{checkpoint_.first_stored({name + "." + style.router, name + ".router"}), experts, hidden};
  MoeParts parts{.router = with_bias(router, checkpoint_.router(router), style.mlp.biased),
                 .routing = {style.routing},
                 .gating = style.mlp.gating,
                 .weights_input = style.weights_input};
  if (style.choice_bias) {
    const std::string bias =
        checkpoint_.first_stored({router.name + ".e_score_correction_bias", name + ".e_score_correction_bias"});
    parts.routing.choice_bias = checkpoint_.vector(bias, experts, 0);
  }
  parts.experts = read_experts(name + ".experts", style);
  if (style.shared_width > 0) {
    const std::string usual = name + (style.gates_shared ? ".shared_expert" : ".shared_experts");
    const std::string shared = style.shared.empty() ? usual : name_in(layer, style.shared);
    parts.shared = read_mlp(shared, style.shared_width, {style.mlp.gating, style.mlp.biased, style.mlp.layout});
    const Module gate{shared + "_gate", 1, hidden};
    if (style.gates_shared) parts.shared_gate = with_bias(gate, checkpoint_.router(gate), false);
  }
  if (style.mlp.hidden_size > 0) return add_latent_experts(name, std::move(parts), input);
  nybble::add_moe(program_, name, parts, input, sum());
}

// The table is looked up as embeddings are, and floats hold its numbers exactly. Dummy weights spread tokens evenly.
View Decoder::experts_of_tokens(const std::string& table, const RoutingRule& rule) {
  const int columns = round_up(rule.top_k, 8);
  const auto stored =
      std::make_shared<std::vector<float>>(checkpoint_.integers(table, {stack_->vocabulary, rule.top_k}));
  for (const float expert : *stored) {
    if (expert < 0 || expert >= rule.experts)
      fail("tensor {} names expert {}, but there are {}", table, expert, rule.experts);
  }
  const auto fill = [=](Range rows, float* values) {
    for (int token = rows.begin; token < rows.end; ++token, values += columns) {
      const size_t first = size_t{1} * token * rule.top_k;
      for (int i = 0; i < rule.top_k; ++i)
        values[i] = stored->empty() ? static_cast<float>((first + i) % rule.experts) : (*stored)[first + i];
    }
  };
  auto look_up = std::make_shared<EmbeddingOp>();
  look_up->own = Part{
      table, {{Element::kF32}}, {std::make_shared<ComputedWeights>(Element::kF32, stack_->vocabulary, columns, fill)}};
  look_up->vocabulary = stack_->vocabulary;
  look_up->table = look_up.get();
  const View experts = program_.add_value("experts of the token", ValueType::kFloat32, columns);
  program_.nodes.push_back({look_up, {}, experts, table, program_.passes});
  return experts;
}

void Decoder::add_softplus_experts(int layer, const MoeStyle& style, bool hashed, const View& input) {
  const int experts = style.routing.experts;
  const std::string name = checkpoint_.first_stored({name_in(layer, style.module), name_in(layer, "mlp")});
  const Module router{name + ".gate", experts, input.size()};
  const std::string bias = checkpoint_.first_stored({router.name + ".bias", router.name + ".e_score_correction_bias"});
  MoeParts parts{.router = with_bias(router, checkpoint_.router(router), false),
                 .routing = {style.routing},
                 .gating = style.mlp.gating,
                 .experts = read_experts(name + ".experts", style),
                 .shared = read_mlp(name + ".shared_experts", style.shared_width, style.mlp),
                 .choice = SoftplusChoiceOp(
                     style.routing.top_k, hashed ? std::vector<float>(experts) : checkpoint_.vector(bias, experts, 0))};
  if (hashed) parts.listed_experts = experts_of_tokens(router.name + ".tid2eid", style.routing);
  nybble::add_moe(program_, name, parts, input, sum());
}

}  // namespace nybble
