#include <algorithm>

#include "checkpoint/config.h"
#include "models/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

// Published configs name a window that they do not use.
int window_of(const Decoder& decoder, int layer, int first_sliding) {
  const Setting& config = decoder.config();
  if (!config["use_sliding_window"].value_or(false) || !config["sliding_window"]) return 0;
  const Setting type = decoder.of_layer(config["layer_types"], layer);
  const bool slides = type ? type.keyword() == "sliding_attention" : layer >= first_sliding;
  return slides ? read_size(config["sliding_window"]) : 0;
}

void describe_dense(Decoder decoder, AttentionStyle style) {
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    style.window = window_of(decoder, layer, decoder.config()["max_window_layers"].value_or(28));
    decoder.add_self_attention(layer, style);
    decoder.add_gated_mlp(layer, read_size(decoder.config()["intermediate_size"]), {decoder.silu()});
  }
  decoder.finish();
}

AttentionStyle qwen3_attention(const Setting& config) {
  const bool bias = config["attention_bias"].value_or(false);
  return {.qkv_bias = bias, .output_bias = bias, .head_norms = true};
}

}  // namespace

void describe_qwen2(const Blueprint& blueprint) { describe_dense(Decoder(blueprint), {.qkv_bias = true}); }

// For text, its three kinds of position are all the token's index, which is plain RoPE.
void describe_qwen2_5_omni(const Blueprint& blueprint) {
  describe_dense(Decoder(blueprint, {.wrapper = "thinker"}), {.qkv_bias = true});
}

void describe_qwen3(const Blueprint& blueprint) {
  describe_dense(Decoder(blueprint, {.head_dim = 128}), qwen3_attention(blueprint.checkpoint.config()));
}

void describe_qwen3_moe(const Blueprint& blueprint) {
  Decoder decoder(blueprint);
  const Setting& config = decoder.config();
  AttentionStyle attention = qwen3_attention(config);
  MixtureStyle mixture{
      .routing = decoder.read_routing(), .width = read_size(config["moe_intermediate_size"]), .mlp = {decoder.silu()}};
  mixture.routing.renormalizes = config["norm_topk_prob"].value_or(false);
  const std::vector<Setting> dense_layers = config["mlp_only_layers"].items();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    attention.window = window_of(decoder, layer, 0);
    decoder.add_self_attention(layer, attention);
    if (std::ranges::count(dense_layers, layer, &Setting::as<int>) > 0 ||
        (layer + 1) % read_size(config["decoder_sparse_step"], 1) != 0) {
      decoder.add_gated_mlp(layer, read_size(config["intermediate_size"]), mixture.mlp);
    } else {
      decoder.add_mixture(layer, mixture);
    }
  }
  decoder.finish();
}

}  // namespace nybble
