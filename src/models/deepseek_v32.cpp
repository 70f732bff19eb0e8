// DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention, in which a query sees only the tokens that an indexer
// chooses. From GLM-5.2 on, most layers have no indexer and take the choice of an earlier one.

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr std::string_view kSparseReads =
    "attention_bias, qk_rope_head_dim, scoring_func, topk_method, routed_scaling_factor, norm_topk_prob, n_group, "
    "n_shared_experts, index_topk";
constexpr ConfigRules kDeepseekV32Rules = {
    R"({"max_position_embeddings": 163840, "routed_scaling_factor": 2.5, "n_group": 8, "index_topk": 2048})",
    kSparseReads, R"({"rope_interleave": [true], "indexer_rope_interleave": [false], "indexer_types": [],
                      "index_topk_pattern": [], "index_topk_freq": [1]})"};
constexpr ConfigRules kGlm5Rules = {
    R"({"max_position_embeddings": 202752, "routed_scaling_factor": 2.5, "topk_group": 1, "index_topk": 2048,
        "rms_norm_eps": 1e-5})",
    kSparseReads, R"({"rope_interleave": [true], "indexer_rope_interleave": [true]})"};

void describe_sparse(Decoder decoder, Indexer own) {
  const Setting& config = decoder.config();
  for (const Setting& type : config["layer_types"].items())
    is_one_of(type, {"indexed_attention", "deepseek_sparse_attention"}, {});
  decoder.require_full_attention({"indexed_attention", "deepseek_sparse_attention"});
  if (!config["q_lora_rank"]) config["q_lora_rank"].reject("is missing, and the indexer reads the queries' latent");
  if (shares_choice(decoder, 0))
    (config["indexer_types"] | config["index_topk_pattern"] | config["index_skip_topk_offset"])
        .reject("leaves the first layer without an indexer");
  const MoeStyle moe = decoder.deepseek_moe(Scoring::kSigmoid);
  const auto add_layer = [&](int layer) {
    const bool drafts = layer == decoder.layers();
    decoder.add_mla(layer, !drafts && shares_choice(decoder, layer) ? Indexer::kShared : own);
    decoder.add_mlp_or_moe(layer, moe, config["mlp_layer_types"], config["first_k_dense_replace"].value_or(3));
  };
  for (int layer = 0; layer < decoder.layers(); ++layer) add_layer(layer);
  decoder.finish();
  decoder.add_mtp(add_layer);
}

}  // namespace

void describe_deepseek_v32(const Blueprint& blueprint) {
  describe_sparse(Decoder(blueprint, {.rules = kDeepseekV32Rules}), Indexer::kOwn);
}

void describe_glm5(const Blueprint& blueprint) {
  describe_sparse(Decoder(blueprint, {.rules = kGlm5Rules}), Indexer::kInterleaved);
}

}  // namespace nybble
