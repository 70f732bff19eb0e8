// The text path of Llama 4. Three layers in four have RoPE and attend within chunks. The fourth has no RoPE, sees all
// tokens, and scales its queries by their position. A token goes to one expert and to a shared one.

#include <algorithm>

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr ConfigRules kLlama4Rules = {
    .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 500000})",
    .reads = "attention_bias, attention_chunk_size, use_qk_norm, no_rope_layers, no_rope_layer_interval"};

// Despite its name, no_rope_layers has a 1 for each layer that has RoPE.
bool has_rope(const Decoder& decoder, int layer) {
  const Setting listed = decoder.config()["no_rope_layers"];
  if (!listed.items().empty()) return decoder.of_layer(listed, layer).as<int>() != 0;
  return (layer + 1) % read_size(decoder.config()["no_rope_layer_interval"], 4) != 0;
}

// 0 if the layer sees all tokens.
int chunk_of(const Decoder& decoder, int layer) {
  constexpr const char* kKey = "attention_chunk_size";
  const Setting& config = decoder.config();
  const bool has_chunks = !is_null_in(config, kKey);
  const Setting type = decoder.of_layer(config["layer_types"], layer);
  const bool is_chunked =
      type ? is_one_of(type, {"chunked_attention"}, {"full_attention"}) : has_chunks && has_rope(decoder, layer);
  if (is_chunked && !has_chunks) type.reject("is chunked_attention, but attention_chunk_size is null");
  return is_chunked ? read_size(config[kKey], 8192) : 0;
}

// The first releases have a number in place of the flag.
QueryScale read_temperature(const Setting& config) {
  constexpr const char* kKey = "attn_temperature_tuning";
  if (config[kKey].json().is_number() ? config[kKey].as<double>() == 0 : !is_not_turned_off(config, kKey)) return {};
  return {config["attn_scale"].value_or(0.1F), read_size(config["floor_scale"], 8192), 1};
}

AttentionStyle llama4_attention(const Decoder& decoder, int layer) {
  const Setting& config = decoder.config();
  const bool bias = config["attention_bias"].value_or(false);
  const bool rotates = has_rope(decoder, layer);
  const int chunk = chunk_of(decoder, layer);
  return {.qkv_bias = bias,
          .output_bias = bias,
          .weightless_norms = rotates && is_not_turned_off(config, "use_qk_norm"),
          .window = chunk,
          .chunked = chunk > 0,
          .interleaved_rope = rotates,
          .rope = rotates ? std::nullopt : std::optional(Rope{}),
          .query_scale = rotates ? QueryScale{} : read_temperature(config)};
}

bool has_experts(const Setting& config, int layer) {
  if (!config["moe_layers"]) return (layer + 1) % read_size(config["interleave_moe_layer_step"], 1) == 0;
  return std::ranges::any_of(config["moe_layers"].items(), [&](const Setting& own) { return own.as<int>() == layer; });
}

}  // namespace

void describe_llama4(const Blueprint& blueprint) {
  Decoder decoder(blueprint,
                  {.head_dim = 128, .wrapper = blueprint.has_towers() ? "language_model" : "", .rules = kLlama4Rules});
  const Setting& config = decoder.config();
  decoder.require_full_attention({"chunked_attention"});
  const int width = read_size(config["intermediate_size"]);
  // With one choice, the renormalized weight of its output is 1.
  const MoeStyle moe{.routing = decoder.read_routing(),
                     .width = width,
                     .shared_width = width,
                     .mlp = {decoder.silu()},
                     .module = "feed_forward",
                     .router = "router",
                     .shared = "feed_forward.shared_expert",
                     .weights_input = true};
  if (moe.routing.top_k != 1) config["num_experts_per_tok"].reject("must be 1 in this family");
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, llama4_attention(decoder, layer));
    if (has_experts(config, layer)) {
      decoder.add_moe(layer, moe);
    } else {
      decoder.add_mlp(layer, read_size(config["intermediate_size_mlp"]), moe.mlp, moe.module);
    }
  }
  decoder.finish();
}

}  // namespace nybble
