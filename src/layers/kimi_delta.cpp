// Kimi delta attention, as in GLM-5.3-Flash: a delta net whose forget gate and output gate come from GEMMs of low rank.
// Ranks share out the heads.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/kimi_delta_rule/kimi_delta_rule.h"
#include "ops/sigmoid_gate/sigmoid_gate.h"

namespace nybble {
namespace {

// Without a bound, transformers takes another function for the decay, which no published model uses.
float read_least_decay(const Setting& config) {
  const Setting nested = config["linear_attn_config"];
  const Setting least = nested["gate_lower_bound"] | config["linear_lower_bound"];
  const bool is_unbounded =
      !least && (nested ? !nested["safe_gate"].value_or(true) : is_null_in(config, "linear_lower_bound"));
  if (is_unbounded || least.value_or(-5.0F) >= 0 || !std::isfinite(least.value_or(-5.0F)))
    least.reject("must be a number below 0");
  return least.value_or(-5.0F);
}

}  // namespace

View Decoder::kimi_delta_attention(int layer, const View& input) {
  const std::string name = name_in(layer, "self_attn");
  const Setting nested = config()["linear_attn_config"];
  const int heads = read_size(nested["num_heads"] | config()["linear_num_heads"], 0, 1024);
  const int dim = read_size(nested["head_dim"] | config()["linear_head_dim"], 0, KimiDeltaRuleOp::kMaxDim);
  const Setting taps_setting = nested["short_conv_kernel_size"] | config()["linear_conv_kernel_dim"];
  const int taps = read_size(taps_setting, 4, CausalConvOp::kMaxTaps);
  if (taps == 1) taps_setting.reject("must be at least 2");
  const int channels = heads * dim;
  const std::string forget = checkpoint_.stores(name + ".forget_gate") ? name + ".forget_gate" : name;

  // As in the other delta net, --quantization leaves the gates alone.
  const auto read_gates = [&](const std::string& module, int outputs, int inputs) {
    return with_bias({module, outputs, inputs}, checkpoint_.as_stored({module, outputs, inputs}), false);
  };
  std::vector<Part> parts;
  std::vector<float> taps_of_all;
  const bool has_one_conv = checkpoint_.stores(name + ".conv1d");
  if (has_one_conv) taps_of_all = checkpoint_.array(name + ".conv1d.weight", {3 * channels, 1, taps}, 0);
  for (const char* part : {".q_", ".k_", ".v_"}) {
    parts.push_back(read_part({name + part + "proj", channels, input.size()}, false));
    if (has_one_conv) continue;
    const std::vector<float> own = checkpoint_.array(name + part + "conv1d.weight", {channels, 1, taps}, 1.0F / taps);
    taps_of_all.insert(taps_of_all.end(), own.begin(), own.end());
  }
  parts.push_back(read_gates(name + ".b_proj", heads, input.size()));
  KimiDeltaRuleOp rule(checkpoint_.vector(forget + ".A_log", heads, 0),
                       checkpoint_.vector(forget + ".dt_bias", channels, 0), read_least_decay(config()));
  for (float& rate : rule.rates) rate = std::exp(rate);

  // Snapshots of the state are found by the keys of pages, so even a model with no attention needs a table of those.
  program_.kv_kind(0);
  const int axis = program_.add_axis({ShardAxis::Kind::kHeads, heads, heads});
  const Run head = {Run::Per::kUnit, dim};
  const View projected = program_.add_sharded("q, k, v and b", axis, {head, head, head, {Run::Per::kUnit, 1}});
  const View mixed = program_.add_sharded("convolved", axis, {head, head, head});
  const View recalled = program_.add_sharded("heads", axis, {head});
  const auto gate_of = [&](const std::string& start) {
    const View narrow = program_.add_value(start, ValueType::kActivation, dim);
    program_.add(GemmOp({read_gates(start + "a_proj", dim, input.size())}), {input}, narrow, name);
    return program_.add(GemmOp({read_gates(start + "b_proj", channels, dim)}), {narrow},
                        program_.add_sharded(start, axis, {head}), name);
  };
  program_.add(GemmOp(std::move(parts)), {input}, projected, name);
  const View forget_gate = gate_of(forget + ".f_");
  const View output_gate = gate_of(name + ".g_");
  program_.add(CausalConvOp(std::move(taps_of_all), taps), {program_.runs_of(projected, {0, 3})}, mixed, name);
  program_.add(std::move(rule), {mixed, forget_gate, program_.runs_of(projected, {3, 4})}, recalled, name);
  add_norm(name, read_norm(name + ".o_norm", dim), recalled, recalled);
  program_.add(SigmoidGateOp(), {recalled, output_gate}, recalled, name);
  return project(read_output({name + ".o_proj", stack_->hidden_size, channels}, false), recalled);
}

}  // namespace nybble
