// The text path of Muse-Glimmer. As in Gemma, each block has a norm before it and after it. Attention is gated, and
// three layers in four have a window and RoPE, while the fourth has neither.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/gemma_blocks.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr ConfigRules kMuseRules = {
    .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": 2048,
                    "final_logit_softcapping": 20, "rope_theta": 10000})",
    .reads = "attention_bias, final_logit_softcapping, layer_rope_theta",
    .fixed = R"({"hidden_activation": ["silu", "swish"]})"};

// transformers takes an entry of layer_rope_theta only as a flag, so one that names another theta is ambiguous.
bool has_rope(const Decoder& decoder, int layer, bool usually) {
  const Setting& config = decoder.config();
  const Setting own = decoder.of_layer(config["layer_rope_theta"], layer);
  if (!own) return usually;
  const Setting theta = config["rope_scaling"]["rope_theta"] | config["rope_parameters"]["rope_theta"];
  if (own.as<float>() != 0 && own.as<float>() != (theta | config["rope_theta"]).as<float>())
    own.reject("must be 0 or rope_theta");
  return own.as<float>() != 0;
}

}  // namespace

void describe_muse_glimmer(const Blueprint& blueprint) {
  constexpr int kHeadDim = 128;
  Decoder decoder(blueprint, {.head_dim = kHeadDim,
                              .norm_offset = 1,
                              .wrapper = "model",
                              .rules = kMuseRules,
                              .body = "model.language_model."});
  const Setting& config = decoder.config();
  const bool bias = config["attention_bias"].value_or(false);
  const float score_scale = read_positive(config["qk_scale_factor"], 3.87F) /
                            std::sqrt(static_cast<float>(read_size(config["head_dim"], kHeadDim)));
  const auto add_normed = [&](const View& term, const std::string& module) {
    decoder.add_normed_to_residual(term, module, 1, read_positive(config["post_norm_eps"], 1e-8F));
  };
  decoder.norm_embedding();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const bool is_usually_local = (decoder.layers() - 1 - layer) % 4 != 0;
    const AttentionStyle style = {
        .qkv_bias = bias,
        .output_bias = bias,
        .weightless_norms = true,
        .window = decoder.slides(layer).value_or(is_usually_local) ? decoder.window() : 0,
        .gate = OutputGate::kApart,
        .rope = has_rope(decoder, layer, is_usually_local) ? std::nullopt : std::optional(Rope{}),
        .score_scale = score_scale};
    add_normed(decoder.attention(layer, style, decoder.start_layer(layer)),
               decoder.name_in(layer, "post_attention_layernorm"));
    add_normed(gemma_mlp(decoder, layer, read_size(config["intermediate_size"]), decoder.silu()),
               decoder.name_in(layer, "post_feedforward_layernorm"));
  }
  decoder.finish({.factor = read_positive(config["output_multiplier"], 0.19611614F),
                  .cap = read_logit_cap(config),
                  .plain_norm = true});
}

}  // namespace nybble
