// Mistral is Llama with an optional window. Ministral 3 also scales its queries by their position, as does Mistral 4,
// which has MLA and experts. Mistral 3 is a vision tower beside any of these, which its config names.

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr std::string_view kMistralDefaults = R"("max_position_embeddings": 131072, "sliding_window": 4096)";
constexpr std::string_view kMinistral3Defaults = R"("max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
  "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
                      "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})";
constexpr std::string_view kMistral4Defaults = R"("max_position_embeddings": 1048576, "topk_group": 1,
  "rope_parameters": {"rope_type": "yarn", "factor": 128, "original_max_position_embeddings": 8192,
                      "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})";
constexpr std::string_view kMistral4Reads =
    "attention_bias, qk_rope_head_dim, rope_interleave, routed_scaling_factor, norm_topk_prob, n_group, "
    "n_shared_experts";

// transformers takes a config with layer_types for Ministral, whose layers may differ.
void describe_dense(Decoder decoder) {
  const Setting& config = decoder.config();
  const bool has_window = config["sliding_window"] && !is_null_in(config, "sliding_window");
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, {.window = decoder.slides(layer).value_or(has_window) ? decoder.window() : 0});
    decoder.add_mlp(layer, read_size(config["intermediate_size"]), {decoder.silu()});
  }
  decoder.finish();
}

// `own_defaults` are the members of a JSON object. Beside a tower, the head is tied unless the config says otherwise.
Decoder mistral_decoder(const Blueprint& blueprint, std::string_view own_defaults, DecoderStyle style = {}) {
  const bool has_tower = blueprint.has_towers();
  const std::string defaults = fmt::format(R"({{"tie_word_embeddings": {}, {}}})", has_tower, own_defaults);
  style.wrapper = has_tower ? "language_model" : "";
  style.rules.defaults = defaults;
  return Decoder(blueprint, style);
}

}  // namespace

void describe_mistral(const Blueprint& blueprint) { describe_dense(mistral_decoder(blueprint, kMistralDefaults)); }

void describe_ministral3(const Blueprint& blueprint) {
  describe_dense(mistral_decoder(blueprint, kMinistral3Defaults, {.head_dim = 128, .scales_queries = true}));
}

void describe_mistral4(const Blueprint& blueprint) {
  // Unlike DeepSeek's, its partial_rotary_factor is a share of the whole query.
  const Setting sizes = text_config(blueprint.checkpoint.config());
  const int rotary = read_size(sizes["qk_rope_head_dim"], 0, 4096);
  const int whole = rotary + read_size(sizes["qk_nope_head_dim"], 0, 4096);
  const std::string defaults =
      fmt::format(R"({}, "partial_rotary_factor": {})", kMistral4Defaults, static_cast<double>(rotary) / whole);
  Decoder decoder = mistral_decoder(
      blueprint, defaults, {.rules = {.reads = kMistral4Reads}, .scales_queries = true, .rope_head_dim = whole});
  const Setting& config = decoder.config();
  decoder.require_full_attention();
  const MoeStyle moe = decoder.deepseek_moe(Scoring::kSoftmax);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_mla(layer);
    decoder.add_mlp_or_moe(layer, moe, {}, config["first_k_dense_replace"].value_or(0));
  }
  decoder.finish();
}

void describe_mistral3(const Blueprint& blueprint) {
  const Setting type = blueprint.checkpoint.config()["text_config"]["model_type"];
  if (type.keyword() == "ministral3") return describe_ministral3(blueprint);
  if (type.keyword() == "mistral4") return describe_mistral4(blueprint);
  if (type) is_one_of(type, {"mistral", "ministral"}, {"ministral3", "mistral4"});
  describe_mistral(blueprint);
}

}  // namespace nybble
