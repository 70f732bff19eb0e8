// Gemma 4: Gemma 3's blocks with wider heads in the layers of full attention, and by its config experts, per-layer
// inputs or shared KV.

#include <fmt/core.h>

#include <cmath>

#include "checkpoint/config.h"
#include "layers/gemma4_attention.h"
#include "layers/gemma_blocks.h"
#include "models/families.h"
#include "models/towers.h"

namespace nybble {
namespace {

constexpr std::string_view kGemma4Common = R"(
  "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
  "rope_parameters": {
    "sliding_attention": {"rope_theta": 10000},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}
  })";
constexpr std::string_view kGemma4Reads =
    "attention_bias, final_logit_softcapping, num_kv_shared_layers, per_layer_config, rope_local_base_freq";
// The tokens of images see each other, and text is causal.
constexpr std::string_view kGemma4Fixed = R"({"use_bidirectional_attention": [false, "vision"]})";

std::optional<View> add_per_layer_inputs(Decoder& decoder) {
  const Setting& config = decoder.config();
  const Setting width = config["hidden_size_per_layer_input"];
  if (width.value_or(0) == 0 || is_null_in(config, "hidden_size_per_layer_input")) return std::nullopt;
  const int rows = read_size(config["vocab_size_per_layer_input"]);
  if (rows < config["vocab_size"].as<int>()) config["vocab_size_per_layer_input"].reject("must be at least vocab_size");
  return decoder.per_layer_inputs(read_size(width, 0, 4096), rows);
}

// `own_defaults` are the members of a JSON object.
void describe_gemma4_with(const Blueprint& blueprint, std::string_view own_defaults) {
  const std::string defaults = fmt::format("{{{}, {}}}", kGemma4Common, own_defaults);
  Decoder decoder(blueprint, {.wrapper = "language_model",
                              .rules = {defaults, kGemma4Reads, kGemma4Fixed},
                              .body = blueprint.has_towers() ? "model.language_model." : "model.",
                              .rope_by_layer_type = true});
  const Setting& config = decoder.config();
  std::optional<MoeStyle> moe;
  if (config["enable_moe_block"].value_or(false)) {
    moe = {.routing = decoder.read_routing(),
           .width = read_size(config["moe_intermediate_size"] | config["expert_intermediate_size"]),
           .mlp = {read_gelu(config)}};
  }
  Gemma4Attention attention(decoder);
  decoder.scale_embedding(std::sqrt(static_cast<float>(decoder.residual().size())));
  decoder.take_media(0);
  const std::optional<View> more_inputs = add_per_layer_inputs(decoder);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const auto name = [&](const char* module) { return decoder.name_in(layer, module); };
    decoder.add_normed_to_residual(attention.attend(layer), name("post_attention_layernorm"));
    const bool is_wide = attention.shares_kv(layer) && config["use_double_wide_mlp"].value_or(false);
    const View term =
        gemma_mlp(decoder, layer, read_size(config["intermediate_size"]) * (is_wide ? 2 : 1), read_gelu(config));
    if (moe) decoder.add_experts_beside(term, layer, *moe);
    const float factor = decoder.read_scalar(name("layer_scalar"));
    decoder.add_normed_to_residual(term, name("post_feedforward_layernorm"), more_inputs ? 1 : factor);
    if (!more_inputs) continue;
    decoder.add_normed_to_residual(decoder.per_layer_term(layer, *more_inputs, read_gelu(config)),
                                   name("post_per_layer_input_norm"), factor);
  }
  decoder.finish({.cap = read_logit_cap(config)});
}

}  // namespace

void describe_gemma4(const Blueprint& blueprint) {
  describe_gemma4_vision(blueprint);
  describe_gemma4_with(blueprint, R"("max_position_embeddings": 131072, "sliding_window": 512,
                                     "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144)");
}

void describe_gemma4_unified(const Blueprint& blueprint) {
  describe_gemma4_unified_vision(blueprint);
  describe_gemma4_with(blueprint, R"("max_position_embeddings": 262144, "sliding_window": 1024)");
}

}  // namespace nybble
