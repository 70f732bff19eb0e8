// The gated delta net of Qwen3.5 and Qwen3-Next: one GEMM for q, k, v and three gates, a short convolution, the delta
// rule, a gated norm of each head, and out_proj. Ranks share out the value heads, each with its key head.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/gated_delta_rule/gated_delta_rule.h"
#include "ops/rms_norm/rms_norm.h"
#include "ops/sigmoid_gate/sigmoid_gate.h"

namespace nybble {
namespace {

DeltaHeads read_delta_heads(const Setting& config) {
  const DeltaHeads heads = {read_size(config["linear_num_key_heads"], 0, 1024),
                            read_size(config["linear_num_value_heads"], 0, 1024),
                            read_size(config["linear_key_head_dim"], 0, GatedDeltaRuleOp::kMaxKeyDim),
                            read_size(config["linear_value_head_dim"], 0, 1024)};
  if (heads.value_heads % heads.key_heads != 0)
    config["linear_num_key_heads"].reject("must divide linear_num_value_heads");
  return heads;
}

}  // namespace

View Decoder::delta_net(int layer, DeltaNetLayout layout, const View& input) {
  using enum Run::Per;
  const std::string name = name_in(layer, "linear_attn");
  const DeltaHeads heads = read_delta_heads(config());
  const int taps = read_size(config()["linear_conv_kernel_dim"], 4, CausalConvOp::kMaxTaps);
  if (taps == 1) config()["linear_conv_kernel_dim"].reject("must be at least 2");
  const int channels = heads.input_columns();
  const int values = heads.value_columns();

  // Errors in b and a build up in the state, and they are small, so --quantization leaves them alone as producers do.
  const auto read_gates = [&](const char* module, int outputs) {
    const Module gates{name + module, outputs, input.size()};
    return with_bias(gates, checkpoint_.as_stored(gates), false);
  };
  std::vector<Part> parts;
  if (layout == DeltaNetLayout::kByKeyHead) {
    const int group = heads.value_heads / heads.key_heads;
    parts = read_part({name + ".in_proj_qkvz", channels + values, input.size()}, false)
                .deinterleave({heads.key_dim, heads.key_dim, group * heads.value_dim, group * heads.value_dim});
    for (Part& part : read_gates(".in_proj_ba", 2 * heads.value_heads).deinterleave({group, group}))
      parts.push_back(std::move(part));
  } else {
    parts = {read_part({name + ".in_proj_qkv", channels, input.size()}, false),
             read_part({name + ".in_proj_z", values, input.size()}, false), read_gates(".in_proj_b", heads.value_heads),
             read_gates(".in_proj_a", heads.value_heads)};
  }
  CausalConvOp conv(checkpoint_.array(name + ".conv1d.weight", {channels, 1, taps}, 1.0F / taps), taps);
  GatedDeltaRuleOp rule(heads, checkpoint_.vector(name + ".A_log", heads.value_heads, 0),
                        checkpoint_.vector(name + ".dt_bias", heads.value_heads, 0));
  for (float& rate : rule.rates) rate = std::exp(rate);
  // Unlike the family's other norms, it has no offset.
  RmsNorm norm{checkpoint_.vector(name + ".norm.weight", heads.value_dim, 1), epsilon_};

  // Snapshots of the state are found by the keys of pages, so even a model with no attention needs a table of those.
  program_.kv_kind(0);
  const int axis = program_.add_axis({ShardAxis::Kind::kHeads, heads.value_heads, heads.key_heads});
  const Run key = {kGroup, heads.key_dim};
  const Run value = {kUnit, heads.value_dim};
  const View projected =
      program_.add_sharded("q, k, v, z, b and a", axis, {key, key, value, value, {kUnit, 1}, {kUnit, 1}});
  // A head that forgets quickly puts out (q . k) v, and its norm magnifies any error in that product. So these two stay
  // in fp32, as they do in the registers of a fused kernel.
  const View mixed = program_.add_sharded("convolved", axis, {key, key, value}, ValueType::kFloat32);
  const View recalled = program_.add_sharded("recalled", axis, {value}, ValueType::kFloat32);
  const View gated = program_.add_sharded("heads", axis, {value});
  program_.add(GemmOp(std::move(parts)), {input}, projected, name);
  program_.add(std::move(conv), {program_.runs_of(projected, {0, 3})}, mixed, name);
  program_.add(std::move(rule), {mixed, program_.runs_of(projected, {4, 6})}, recalled, name);
  const View gate = program_.runs_of(projected, {3, 4});
  if (config()["output_gate_type"].keyword() == "sigmoid") {
    add_norm(name, std::move(norm), recalled, gated);
    program_.add(SigmoidGateOp(), {gated, gate}, gated, name);
  } else {
    program_.add(RmsNormOp(std::move(norm)), {recalled, gate}, gated, name);
  }
  return project(read_part({name + ".out_proj", stack_->hidden_size, values}, false), gated);
}

}  // namespace nybble
