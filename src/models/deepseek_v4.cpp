// DeepSeek-V4: attention over a window and over pooled groups of tokens, experts in every layer, and hyper-connections.
// In its first layers a table gives each token its experts. Its MTP layer has only the window.

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

// One release of transformers saved compress_rope_parameters, which repeats other keys. The dialect reads expert_dtype.
constexpr ConfigRules kDeepseekV4Rules = {
    .defaults = R"({"max_position_embeddings": 1048576, "sliding_window": 128, "index_topk": 512,
                    "num_key_value_heads": 1})",
    .reads =
        "qk_rope_head_dim, compress_rope_theta, compress_rope_parameters, routed_scaling_factor, swiglu_limit, "
        "index_topk, expert_dtype",
    .fixed = R"({"scoring_func": ["sqrtsoftplus"], "topk_method": ["noaux_tc"], "n_shared_experts": [1],
                 "num_key_value_heads": [1], "rope_interleave": [true]})"};

constexpr const char* kIndexed = "compressed_sparse_attention";
constexpr const char* kHeavy = "heavily_compressed_attention";
constexpr const char* kSliding = "sliding_attention";

// The published configs name each kind by its usual group.
std::string attention_type(const Decoder& decoder, int layer) {
  const Setting& config = decoder.config();
  if (layer == decoder.layers()) return kSliding;
  if (const Setting type = decoder.of_layer(config["layer_types"], layer)) return type.keyword();
  const Setting ratio = decoder.of_layer(config["compress_ratios"], layer);
  const int group = ratio.value_or(layer >= 2 && layer % 2 == 1 ? 4 : 128);
  if (group != 0 && group != 4 && group != 128) ratio.reject("must be 0, 4 or 128");
  return group == 0 ? kSliding : (group == 4 ? kIndexed : kHeavy);
}

void add_pooled_attention(Decoder& decoder, int layer) {
  const Setting& config = decoder.config();
  const std::string type = attention_type(decoder, layer);
  const bool indexed = type == kIndexed;
  const Setting rate = config[indexed ? "compress_rate_csa" : "compress_rate_hca"] | config["compress_rates"][type];
  const int group = type == kSliding ? 0 : read_pool_size(rate, indexed ? 4 : 128);
  decoder.add_to_residual(decoder.pooled_attention(layer, group, indexed, decoder.start_layer(layer)));
}

}  // namespace

void describe_deepseek_v4(const Blueprint& blueprint) {
  const bool in_memory = blueprint.checkpoint.stores("model.layers.0.self_attn");
  ModuleNames names = {.embedding = "embed", .head = "head", .may_lack_parent = true};
  if (!in_memory) {
    names.input_norm = "attn_norm";
    names.attention = "attn";
  }
  Decoder decoder(blueprint, {.rules = kDeepseekV4Rules, .names = names, .without_rope = true});
  const Setting& config = decoder.config();
  if (config["expert_dtype"] && !blueprint.checkpoint.is_quantized())
    config["expert_dtype"].reject("is set, but there is no quantization_config");
  for (const Setting& type : config["layer_types"].items()) is_one_of(type, {kIndexed, kHeavy, kSliding}, {});
  const int width = read_size(config["moe_intermediate_size"]);
  MoeStyle moe{.routing = decoder.read_routing(),
               .width = width,
               .shared_width = width,
               .mlp = {decoder.silu()},
               .module = "ffn"};
  moe.routing.factor = read_positive(config["routed_scaling_factor"], 1.5F);
  moe.mlp.gating.limit = read_positive(config["swiglu_limit"], 10);

  const auto add_layer = [&](int layer, bool hashed) {
    decoder.add_between_streams(layer, "attn", [&] { add_pooled_attention(decoder, layer); });
    decoder.add_between_streams(layer, "ffn", [&] {
      const std::string norm = decoder.name_in(layer, in_memory ? "post_attention_layernorm" : "ffn_norm");
      decoder.add_softplus_experts(layer, moe, hashed, decoder.normed(decoder.residual(), norm));
    });
  };
  decoder.start_streams();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const Setting type = decoder.of_layer(config["mlp_layer_types"], layer);
    add_layer(layer, type ? is_one_of(type, {"hash_moe"}, {"moe"}) : layer < config["num_hash_layers"].value_or(3));
  }
  decoder.finish_streams(true);
  decoder.finish();
  decoder.add_deepseek_v4_mtp([&](int layer) { add_layer(layer, false); });
}

}  // namespace nybble
