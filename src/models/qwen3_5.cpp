// Qwen3-Next, and Qwen3.5 with its successors: hybrids in which most layers are gated delta nets, and the others gated
// attention.

#include <algorithm>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"
#include "models/towers.h"

namespace nybble {
namespace {

constexpr const char* kHybridDefaults = R"({"max_position_embeddings": 32768, "partial_rotary_factor": 0.25})";
// As in transformers, the state is fp32 even where mamba_ssm_dtype allows less.
constexpr const char* kHybridFixed = R"({
  "attn_output_gate": [true], "output_gate_type": ["silu", "swish"], "layer_scale": [false],
  "mamba_ssm_dtype": ["float32", "bfloat16", "float16"], "qk_norm": [true], "use_qk_norm": [true]})";

DecoderStyle hybrid_style(std::string_view reads) {
  return {.head_dim = 256, .norm_offset = 1, .rules = {kHybridDefaults, reads, kHybridFixed}};
}

// The classes for text alone are saved under either start of their names, and may come with towers too.
DecoderStyle qwen3_5_style(const Setting& config, std::string_view reads) {
  DecoderStyle style = hybrid_style(reads);
  style.wrapper = "model";
  style.body = config["text_config"] ? "model.language_model." : "model.";
  return style;
}

MoeStyle hybrid_moe(const Decoder& decoder) {
  return {.routing = decoder.read_routing(),
          .width = read_size(decoder.config()["moe_intermediate_size"]),
          .shared_width = read_size(decoder.config()["shared_expert_intermediate_size"]),
          .mlp = {decoder.silu()},
          .gates_shared = true};
}

// `add_feed_forward(layer)` adds the second block of each layer, and of the drafter's.
void describe_hybrid(Decoder& decoder, DeltaNetLayout layout, FunctionRef<void(int)> add_feed_forward) {
  const Setting& config = decoder.config();
  decoder.require_full_attention({"linear_attention"});
  const bool bias = config["attention_bias"].value_or(false);
  const auto add_layer = [&](int layer, bool is_recurrent) {
    if (is_recurrent) {
      decoder.add_to_residual(decoder.delta_net(layer, layout, decoder.start_layer(layer)));
    } else {
      decoder.add_attention(
          layer, {.qkv_bias = bias, .output_bias = bias, .head_norms = true, .gate = OutputGate::kAfterQueries});
    }
    add_feed_forward(layer);
  };
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const Setting type = decoder.of_layer(config["layer_types"], layer);
    add_layer(layer, type ? type.keyword() == "linear_attention"
                          : (layer + 1) % read_size(config["full_attention_interval"], 4) != 0);
  }
  decoder.finish();
  decoder.add_qwen_mtp([&](int layer) { add_layer(layer, false); });
}

}  // namespace

void describe_qwen3_5(const Blueprint& blueprint) {
  describe_qwen3_vision(blueprint, false);
  Decoder decoder(blueprint, qwen3_5_style(blueprint.checkpoint.config(), "attention_bias"));
  const int width = read_size(decoder.config()["intermediate_size"]);
  describe_hybrid(decoder, DeltaNetLayout::kApart, [&](int layer) { decoder.add_mlp(layer, width, {decoder.silu()}); });
}

void describe_qwen3_5_moe(const Blueprint& blueprint) {
  describe_qwen3_vision(blueprint, false);
  Decoder decoder(blueprint,
                  qwen3_5_style(blueprint.checkpoint.config(), "attention_bias, shared_expert_intermediate_size"));
  const MoeStyle moe = hybrid_moe(decoder);
  describe_hybrid(decoder, DeltaNetLayout::kApart, [&](int layer) { decoder.add_moe(layer, moe); });
}

void describe_qwen3_next(const Blueprint& blueprint) {
  Decoder decoder(blueprint, hybrid_style("attention_bias, shared_expert_intermediate_size, norm_topk_prob"));
  const Setting& config = decoder.config();
  MoeStyle moe = hybrid_moe(decoder);
  moe.routing.renormalizes = is_not_turned_off(config, "norm_topk_prob");
  const std::vector<Setting> dense_layers = config["mlp_only_layers"].items();
  describe_hybrid(decoder, DeltaNetLayout::kByKeyHead, [&](int layer) {
    // The drafter's layer counts as a first one.
    const int index = layer % decoder.layers();
    if (std::ranges::count(dense_layers, index, &Setting::as<int>) > 0 ||
        (index + 1) % read_size(config["decoder_sparse_step"], 1) != 0) {
      decoder.add_mlp(layer, read_size(config["intermediate_size"]), moe.mlp);
    } else {
      decoder.add_moe(layer, moe);
    }
  });
}

}  // namespace nybble
