// GLM-4.5 to 4.7, which have GQA, and GLM-4.7-Flash, which has MLA. Both have DeepSeek-V3's experts and its MTP layer.

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr ConfigRules kGlmRules = {
    .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
                    "first_k_dense_replace": 1, "topk_group": 1, "num_mtp_layers": 1})",
    .reads =
        "attention_bias, use_qk_norm, scoring_func, topk_method, routed_scaling_factor, norm_topk_prob, n_group, "
        "n_shared_experts"};
constexpr ConfigRules kGlmLiteRules = {
    .defaults = R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8,
                    "first_k_dense_replace": 1, "topk_group": 1})",
    .reads =
        "attention_bias, qk_rope_head_dim, rope_interleave, scoring_func, topk_method, routed_scaling_factor, "
        "norm_topk_prob, n_group, n_shared_experts"};

// `mlp_types` is mlp_layer_types, in the family that has it.
void describe_glm(Decoder& decoder, const Setting& mlp_types, FunctionRef<void(int)> add_attention) {
  const Setting& config = decoder.config();
  decoder.require_full_attention();
  const MoeStyle moe = decoder.deepseek_moe(Scoring::kSigmoid);
  const auto add_layer = [&](int layer) {
    add_attention(layer);
    decoder.add_mlp_or_moe(layer, moe, mlp_types, config["first_k_dense_replace"].as<int>());
  };
  for (int layer = 0; layer < decoder.layers(); ++layer) add_layer(layer);
  decoder.finish();
  decoder.add_mtp(add_layer);
}

}  // namespace

void describe_glm4_moe(const Blueprint& blueprint) {
  Decoder decoder(blueprint, {.rules = kGlmRules});
  const Setting& config = decoder.config();
  const AttentionStyle style = {.qkv_bias = config["attention_bias"].value_or(false),
                                .head_norms = config["use_qk_norm"].value_or(false)};
  describe_glm(decoder, {}, [&](int layer) { decoder.add_attention(layer, style); });
}

void describe_glm4_moe_lite(const Blueprint& blueprint) {
  Decoder decoder(blueprint, {.rules = kGlmLiteRules});
  describe_glm(decoder, decoder.config()["mlp_layer_types"], [&](int layer) { decoder.add_mla(layer); });
}

}  // namespace nybble
