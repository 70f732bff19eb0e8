// The text path of GLM-5.3-Flash. Three layers in four are Kimi delta attention, and the fourth is MLA without RoPE
// over the groups of tokens that an indexer chooses. It has DeepSeek-V3's experts and MTP layer, and hyper-connections.

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

// Nothing turns, so how RoPE would pair channels does not matter.
constexpr ConfigRules kGlmFlashRules = {
    .defaults = R"({"max_position_embeddings": 1048576, "routed_scaling_factor": 2.5, "topk_group": 1,
                    "index_topk": 2048, "rms_norm_eps": 1e-5})",
    .reads =
        "attention_bias, scoring_func, topk_method, routed_scaling_factor, norm_topk_prob, n_group, n_shared_experts, "
        "swiglu_limit, index_topk, indexer_rope_interleave",
    .fixed = R"({"qk_rope_head_dim": [0], "mhc": [true], "mla_use_nope": [true], "index_kpool_compress": [true],
                 "index_kpool_always_select_tail": [true]})"};

bool is_recurrent_layer(const Decoder& decoder, int layer) {
  const Setting type = decoder.of_layer(decoder.config()["layer_types"], layer);
  return type ? type.keyword() == "linear_attention" : layer % 4 != 3;
}

}  // namespace

void describe_glm5_flash(const Blueprint& blueprint) {
  Decoder decoder(blueprint,
                  {.wrapper = "model", .rules = kGlmFlashRules, .body = "model.language_model.", .without_rope = true});
  const Setting& config = decoder.config();
  decoder.require_full_attention({"linear_attention", "indexed_attention", "deepseek_sparse_attention"});
  MoeStyle moe = decoder.deepseek_moe(Scoring::kSigmoid);
  moe.mlp.gating.limit = read_positive(config["swiglu_limit"], 10);

  decoder.start_streams();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_between_streams(layer, "attn", [&] {
      if (is_recurrent_layer(decoder, layer))
        return decoder.add_to_residual(decoder.kimi_delta_attention(layer, decoder.start_layer(layer)));
      if (shares_choice(decoder, layer)) {
        (config["indexer_types"] | config["index_topk_pattern"] | config["index_topk_freq"])
            .reject("has a layer share an indexer, which is not supported in this family");
      }
      decoder.add_mla(layer, Indexer::kPooled);
    });
    decoder.add_between_streams(layer, "ffn",
                                [&] { decoder.add_mlp_or_moe(layer, moe, config["mlp_layer_types"], 3); });
  }
  decoder.finish_streams(false);
  decoder.finish();
  // The drafter's layer has a plain residual.
  decoder.add_mtp([&](int layer) {
    decoder.add_mla(layer, Indexer::kPooled);
    decoder.add_moe(layer, moe);
  });
}

}  // namespace nybble
