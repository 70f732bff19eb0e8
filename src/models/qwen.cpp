// Qwen2 and Qwen3, dense and MoE, with and without towers.

#include <algorithm>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"
#include "models/towers.h"

namespace nybble {
namespace {

constexpr const char* kDefaults = R"({"max_position_embeddings": 32768, "sliding_window": 4096})";
constexpr const char* kOmniDefaults =
    R"({"max_position_embeddings": 32768, "sliding_window": 32768, "rope_theta": 1000000})";
constexpr const char* kQwen2VlDefaults = R"({"max_position_embeddings": 32768, "sliding_window": 4096,
  "max_window_layers": 80, "rope_theta": 1000000, "rms_norm_eps": 1e-5})";
constexpr const char* kQwen3VlDefaults = R"({"max_position_embeddings": 128000, "rope_theta": 500000})";
// Whatever attention_bias says, Qwen2 has biases on q, k and v alone.
constexpr const char* kQwen2Fixed = R"({"attention_bias": [true, false], "qkv_bias": [true]})";
constexpr const char* kQwen3Fixed = R"({"qk_norm": [true], "use_qk_norm": [true]})";
constexpr const char* kQwen3VlFixed = R"({"qk_norm": [true], "use_qk_norm": [true], "use_sliding_window": [false]})";

// Published configs name a window that they do not use.
bool has_window(const Setting& config) {
  return config["use_sliding_window"].value_or(false) && !is_null_in(config, "sliding_window");
}

void describe_dense(Decoder decoder, AttentionStyle style) {
  const Setting& config = decoder.config();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const bool slides =
        decoder.slides(layer).value_or(has_window(config) && layer >= config["max_window_layers"].value_or(28));
    if (slides && !config["use_sliding_window"].value_or(false))
      config["layer_types"].reject("has sliding_attention, but use_sliding_window is not true");
    style.window = slides ? decoder.window() : 0;
    decoder.add_attention(layer, style);
    decoder.add_mlp(layer, read_size(config["intermediate_size"]), {decoder.silu()});
  }
  decoder.finish();
}

AttentionStyle qwen3_attention(const Setting& config) {
  const bool bias = config["attention_bias"].value_or(false);
  return {.qkv_bias = bias, .output_bias = bias, .head_norms = true};
}

void describe_moe(Decoder decoder, bool usually_renormalizes) {
  const Setting& config = decoder.config();
  AttentionStyle attention = qwen3_attention(config);
  MoeStyle moe{
      .routing = decoder.read_routing(), .width = read_size(config["moe_intermediate_size"]), .mlp = {decoder.silu()}};
  moe.routing.renormalizes = config["norm_topk_prob"].value_or(usually_renormalizes);
  const std::vector<Setting> dense_layers = config["mlp_only_layers"].items();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    if (decoder.slides(layer).value_or(has_window(config)) != has_window(config))
      config["layer_types"].reject("must follow use_sliding_window, which holds for every layer of this family");
    attention.window = has_window(config) ? decoder.window() : 0;
    decoder.add_attention(layer, attention);
    if (std::ranges::count(dense_layers, layer, &Setting::as<int>) > 0 ||
        (layer + 1) % read_size(config["decoder_sparse_step"], 1) != 0) {
      decoder.add_mlp(layer, read_size(config["intermediate_size"]), moe.mlp);
    } else {
      decoder.add_moe(layer, moe);
    }
  }
  decoder.finish();
}

DecoderStyle qwen3_vl_style(int head_dim) {
  return {.head_dim = head_dim,
          .wrapper = "model",
          .rules = {kQwen3VlDefaults, "attention_bias", kQwen3VlFixed},
          .body = "model.language_model."};
}

}  // namespace

void describe_qwen2(const Blueprint& blueprint) {
  describe_dense(Decoder(blueprint, {.rules = {.defaults = kDefaults, .fixed = kQwen2Fixed}}), {.qkv_bias = true});
}

void describe_qwen2_5_omni(const Blueprint& blueprint) {
  describe_qwen2_5_vision(blueprint, true);
  describe_omni_audio(blueprint);
  describe_dense(Decoder(blueprint, {.wrapper = "thinker", .rules = {.defaults = kOmniDefaults, .fixed = kQwen2Fixed}}),
                 {.qkv_bias = true});
}

void describe_qwen3(const Blueprint& blueprint) {
  describe_dense(Decoder(blueprint, {.head_dim = 128, .rules = {kDefaults, "attention_bias", kQwen3Fixed}}),
                 qwen3_attention(blueprint.checkpoint.config()));
}

void describe_qwen3_moe(const Blueprint& blueprint) {
  describe_moe(Decoder(blueprint, {.rules = {kDefaults, "attention_bias, norm_topk_prob", kQwen3Fixed}}), false);
}

void describe_qwen2_5_vl(const Blueprint& blueprint) {
  describe_qwen2_5_vision(blueprint, false);
  const ConfigRules rules = {.defaults = kQwen2VlDefaults, .fixed = kQwen2Fixed};
  describe_dense(Decoder(blueprint, {.wrapper = "model", .rules = rules, .body = "model."}), {.qkv_bias = true});
}

void describe_qwen3_vl(const Blueprint& blueprint) {
  describe_qwen3_vision(blueprint, true);
  describe_dense(Decoder(blueprint, qwen3_vl_style(128)), qwen3_attention(text_config(blueprint.checkpoint.config())));
}

void describe_qwen3_vl_moe(const Blueprint& blueprint) {
  describe_qwen3_vision(blueprint, true);
  describe_moe(Decoder(blueprint, qwen3_vl_style(0)), true);
}

}  // namespace nybble
