// The parts of Gemma's layers that few other families have: a norm after each block, experts beside the dense MLP, and
// per-layer inputs.

#include "layers/gemma_blocks.h"

#include <cmath>

#include "checkpoint/config.h"
#include "layers/moe.h"
#include "ops/clear/clear.h"
#include "ops/copy/copy.h"
#include "ops/gate/gate.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble {

Gating read_gelu(const Setting& config) {
  const Setting activation = config["hidden_activation"];
  if (activation) is_one_of(activation, {"gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast"}, {});
  return Gating::gelu();
}

std::optional<float> read_logit_cap(const Setting& config) {
  const Setting cap = config["final_logit_softcapping"];
  return cap.value_or(0.0) == 0 ? std::nullopt : std::optional(read_positive(cap));
}

AttentionStyle gemma_attention(Decoder& decoder, bool slides, int head_dim) {
  const bool bias = decoder.config()["attention_bias"].value_or(false);
  return {.qkv_bias = bias,
          .output_bias = bias,
          .head_norms = true,
          .window = slides ? decoder.window() : 0,
          .head_dim = head_dim,
          .rope = decoder.rope_of(slides, head_dim)};
}

View gemma_mlp(Decoder& decoder, int layer, int width, const Gating& gating) {
  const View input = decoder.normed(decoder.residual(), decoder.name_in(layer, "pre_feedforward_layernorm"));
  return decoder.mlp(decoder.name_in(layer, "mlp"), width, {gating}, input);
}

void Decoder::add_normed_to_residual(const View& term, const std::string& module, float factor,
                                     std::optional<float> epsilon) {
  program_.add(RmsNormOp({read_norm(module, term.size()).weight, epsilon.value_or(epsilon_)}, true, factor), {term},
               residual(), module);
}

void Decoder::add_experts_beside(const View& dense, int layer, const MoeStyle& style) {
  const int hidden = stack_->hidden_size;
  const auto name = [&](const char* module) { return name_in(layer, module); };
  // The router's norm has no weights, and its factors for each channel take their place.
  RmsNorm router_norm{checkpoint_.vector(name("router.scale"), hidden, 1), epsilon_};
  for (float& weight : router_norm.weight) weight /= std::sqrt(static_cast<float>(hidden));
  const View router_input = program_.add_value(name("router"), ValueType::kActivation, hidden);
  add_norm(name("router"), std::move(router_norm), residual(), router_input);

  const Module router{name("router.proj"), style.routing.experts, hidden};
  MoeParts parts{.router = with_bias(router, checkpoint_.router(router), false),
                 .routing = {style.routing},
                 .gating = style.mlp.gating,
                 .experts = read_experts(name("experts"), style),
                 .router_input = router_input};
  const std::vector<float> factors = checkpoint_.vector(name("router.per_expert_scale"), style.routing.experts, 1);
  for (size_t i = 0; i < factors.size(); ++i) parts.experts[i].down = parts.experts[i].down.times(factors[i]);
  const View input = normed(residual(), name("pre_feedforward_layernorm_2"));
  const View sum = program_.add_value(name("experts"), ValueType::kFloat32, hidden);
  program_.add(ClearOp(), {}, sum, name("experts"));
  program_.nodes.back().is_of_experts = true;
  nybble::add_moe(program_, name("experts"), parts, input, sum);

  const std::string of_dense = name("post_feedforward_layernorm_1");
  const std::string of_experts = name("post_feedforward_layernorm_2");
  add_norm(of_dense, read_norm(of_dense, hidden), dense, dense);
  program_.add(RmsNormOp(read_norm(of_experts, hidden), true), {sum}, dense, of_experts);
}

// They are (sqrt(width) * table + norm(projection / sqrt(hidden))) / sqrt(2), with each factor moved into the norm.
View Decoder::per_layer_inputs(int width, int table_rows) {
  const int hidden = stack_->hidden_size;
  const Module table{body_ + "embed_tokens_per_layer", table_rows, layers() * width};
  const Module projection{body_ + "per_layer_model_projection", table.inputs, hidden};
  const View inputs = program_.add_value("per-layer inputs", ValueType::kFloat32, table.inputs);
  const View embedded = program_.add_value("embedding", ValueType::kActivation, hidden);
  const View projected = program_.add_value(projection.name, ValueType::kFloat32, table.inputs);
  program_.nodes.push_back({make_embedding(table, true), {}, inputs, table.name, program_.passes});
  program_.add(CopyOp(), {residual()}, embedded, projection.name);
  project_split(read_part(projection, false), GemmRole::kBlock, embedded, projected);

  const std::string module = body_ + "per_layer_projection_norm";
  const float table_factor = std::sqrt(static_cast<float>(width));
  RmsNorm norm = read_norm(module, width);
  norm.epsilon *= static_cast<float>(hidden);
  for (float& weight : norm.weight) weight /= table_factor;
  return program_.add(RmsNormOp(std::move(norm), true, table_factor * std::sqrt(0.5F)), {projected}, inputs, module);
}

View Decoder::per_layer_term(int layer, const View& inputs, const Gating& gating) {
  const int hidden = stack_->hidden_size;
  const int width = inputs.size() / layers();
  const std::string module = name_in(layer, "per_layer_input_gate");
  const View stream =
      program_.add(CopyOp(), {residual()}, program_.add_value(module, ValueType::kActivation, hidden), module);
  const View gate = project(read_part({module, width, hidden}, false), stream);
  const View gated = program_.add(GateOp(gating), {gate, inputs.slice({layer * width, (layer + 1) * width})},
                                  program_.add_value("gated", ValueType::kActivation, width), module);
  return project(read_part({name_in(layer, "per_layer_projection"), hidden, width}, false), gated);
}

}  // namespace nybble
