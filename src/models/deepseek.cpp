#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr ConfigRules kDeepseekRules = {
    .defaults = R"({"max_position_embeddings": 4096})",
    .reads =
        "attention_bias, qk_rope_head_dim, rope_interleave, scoring_func, topk_method, routed_scaling_factor, "
        "norm_topk_prob, n_group, n_shared_experts",
    .fixed = R"({"rope_interleaved": [true]})"};

RoutingRule grouped_routing(const Decoder& decoder) {
  const Setting& config = decoder.config();
  require_keyword(config["scoring_func"], "sigmoid");
  require_keyword(config["topk_method"], "noaux_tc");
  RoutingRule rule = decoder.read_routing();
  rule.scoring = Scoring::kSigmoid;
  rule.renormalizes = is_not_turned_off(config, "norm_topk_prob");
  rule.factor = read_positive(config["routed_scaling_factor"], 2.5F);
  rule.groups = read_size(config["n_group"], 8, kMaxChoices);
  rule.kept_groups = read_size(config["topk_group"], std::min(4, rule.groups), rule.groups);
  if (rule.kept_groups == rule.groups) return rule;
  if (rule.experts % rule.groups != 0 || rule.experts == rule.groups) {
    config["n_group"].reject(fmt::format("must divide the {} experts into groups of two or more", rule.experts));
  }
  if (rule.experts / rule.groups * rule.kept_groups < rule.top_k)
    config["topk_group"].reject("leaves fewer experts than a token chooses");
  return rule;
}

void describe(Decoder decoder) {
  const Setting& config = decoder.config();
  decoder.require_full_attention();
  const int width = read_size(config["moe_intermediate_size"]);
  const int shared = config["n_shared_experts"].value_or(1) == 0 ? 0 : read_size(config["n_shared_experts"], 1, 64);
  const MoeStyle moe{grouped_routing(decoder), width, shared * width, {decoder.silu()}, true};
  const auto add_layer = [&](int layer) {
    decoder.add_mla(layer);
    if (layer < config["first_k_dense_replace"].value_or(3) || layer % read_size(config["moe_layer_freq"], 1) != 0) {
      decoder.add_mlp(layer, read_size(config["intermediate_size"]), moe.mlp);
    } else {
      decoder.add_moe(layer, moe);
    }
  };
  for (int layer = 0; layer < decoder.layers(); ++layer) add_layer(layer);
  decoder.finish();
  decoder.add_mtp(add_layer);
}

}  // namespace

void describe_deepseek_v3(const Blueprint& blueprint) { describe(Decoder(blueprint, {.rules = kDeepseekRules})); }

void describe_kimi_k25(const Blueprint& blueprint) {
  // transformers builds whichever language model this names.
  const Setting type = text_config(blueprint.checkpoint.config())["model_type"];
  if (type) is_one_of(type, {"kimi_k2", "deepseek_v3"}, {"kimi_k25"});
  describe(Decoder(blueprint, {.wrapper = "language_model", .rules = kDeepseekRules}));
}

}  // namespace nybble
