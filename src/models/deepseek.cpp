#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"
#include "models/towers.h"

namespace nybble {
namespace {

constexpr ConfigRules kDeepseekRules = {
    .defaults = R"({"max_position_embeddings": 4096, "routed_scaling_factor": 2.5, "n_group": 8})",
    .reads =
        "attention_bias, qk_rope_head_dim, rope_interleave, scoring_func, topk_method, routed_scaling_factor, "
        "norm_topk_prob, n_group, n_shared_experts",
    .fixed = R"({"rope_interleaved": [true]})"};

void describe(Decoder decoder) {
  const Setting& config = decoder.config();
  decoder.require_full_attention();
  const MoeStyle moe = decoder.deepseek_moe(Scoring::kSigmoid);
  const auto add_layer = [&](int layer) {
    decoder.add_mla(layer);
    decoder.add_mlp_or_moe(layer, moe, {}, config["first_k_dense_replace"].value_or(3),
                           read_size(config["moe_layer_freq"], 1));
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
  describe_kimi_vision(blueprint);
  describe(Decoder(blueprint, {.wrapper = "language_model", .rules = kDeepseekRules}));
}

}  // namespace nybble
