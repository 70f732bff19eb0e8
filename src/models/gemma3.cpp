// Gemma 3. Each block has a norm before it and after it, and five layers in six have a window and a RoPE of their own.

#include <fmt/core.h>

#include <cmath>

#include "checkpoint/config.h"
#include "layers/gemma_blocks.h"
#include "models/families.h"
#include "models/towers.h"

namespace nybble {
namespace {

// Gemma 3's published configs leave out even the sizes that have these values.
constexpr std::string_view kGemma3Defaults = R"({
  "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
  "max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": true,
  "rope_parameters": {"sliding_attention": {"rope_theta": 10000}, "full_attention": {"rope_theta": 1000000}}
})";

}  // namespace

void describe_gemma3(const Blueprint& blueprint) {
  describe_gemma3_vision(blueprint);
  // Beside towers, transformers leaves the logits uncapped and vLLM caps them, so there a cap is refused.
  const std::string reads = fmt::format("attention_bias, query_pre_attn_scalar, rope_local_base_freq{}",
                                        blueprint.has_towers() ? "" : ", final_logit_softcapping");
  Decoder decoder(blueprint, {.norm_offset = 1,
                              .wrapper = blueprint.has_towers() ? "language_model" : "",
                              .rules = {kGemma3Defaults, reads},
                              .rope_by_layer_type = true});
  const Setting& config = decoder.config();
  const int pattern = read_size(config["sliding_window_pattern"], 6);
  decoder.scale_embedding(std::sqrt(static_cast<float>(decoder.residual().size())));
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const bool slides = decoder.slides(layer).value_or((layer + 1) % pattern != 0);
    AttentionStyle style = gemma_attention(decoder, slides, config["head_dim"].as<int>());
    style.score_scale = 1 / std::sqrt(read_positive(config["query_pre_attn_scalar"]));
    decoder.add_normed_to_residual(decoder.attention(layer, style, decoder.start_layer(layer)),
                                   decoder.name_in(layer, "post_attention_layernorm"));
    decoder.add_normed_to_residual(gemma_mlp(decoder, layer, read_size(config["intermediate_size"]), read_gelu(config)),
                                   decoder.name_in(layer, "post_feedforward_layernorm"));
  }
  decoder.finish({.cap = read_logit_cap(config)});
}

}  // namespace nybble
