// Granite: Llama with constant factors on its embeddings, its scores, the output of each block and its logits. Granite
// MoE has experts in place of the MLP. Granite 4 has an MLP that every token goes through, and may have experts too,
// and Mamba-2 in place of attention.

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

// `more_reads` are the keys that only one of the three reads.
Decoder granite_decoder(const Blueprint& blueprint, const char* more_reads = "") {
  const std::string reads =
      std::string("attention_bias, attention_multiplier, embedding_multiplier, residual_multiplier, logits_scaling") +
      more_reads;
  Decoder decoder(blueprint,
                  {.rules = {R"({"mamba_n_groups": 1})", reads, R"({"normalization_function": ["rmsnorm"]})"}});
  decoder.scale_embedding(read_positive(decoder.config()["embedding_multiplier"], 1));
  decoder.scale_blocks(read_positive(decoder.config()["residual_multiplier"], 1));
  return decoder;
}

AttentionStyle granite_attention(const Setting& config) {
  const bool bias = config["attention_bias"].value_or(false);
  return {.qkv_bias = bias, .output_bias = bias, .score_scale = read_positive(config["attention_multiplier"], 1)};
}

MoeStyle granite_moe(const Decoder& decoder) {
  return {.routing = decoder.read_routing(),
          .width = read_size(decoder.config()["intermediate_size"]),
          .mlp = {.gating = decoder.silu(), .layout = MlpLayout::kInputAndOutput},
          .module = "block_sparse_moe",
          .router = "router.layer"};
}

MambaConfig granite_mamba(const Setting& config) {
  const Setting head_dim = config["mamba_d_head"];
  return {.heads = config["mamba_n_heads"],
          .head_dim = head_dim.is_string() && head_dim.keyword() == "auto" ? Setting() : head_dim,
          .groups = config["mamba_n_groups"],
          .state_dim = config["mamba_d_state"],
          .taps = config["mamba_d_conv"],
          .time_limits = config["time_step_limit"],
          .channels = read_size(config["mamba_expand"], 2, 64) * read_size(config["hidden_size"]),
          .biased = config["mamba_proj_bias"].value_or(false),
          .conv_biased = is_not_turned_off(config, "mamba_conv_bias")};
}

void finish_granite(Decoder& decoder) {
  decoder.finish({.factor = 1 / read_positive(decoder.config()["logits_scaling"], 1)});
}

}  // namespace

void describe_granite(const Blueprint& blueprint) {
  Decoder decoder = granite_decoder(blueprint, ", mlp_bias");
  const Setting& config = decoder.config();
  decoder.require_full_attention();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, granite_attention(config));
    decoder.add_mlp(layer, read_size(config["intermediate_size"]),
                    {decoder.silu(), config["mlp_bias"].value_or(false)});
  }
  finish_granite(decoder);
}

void describe_granite_moe(const Blueprint& blueprint) {
  Decoder decoder = granite_decoder(blueprint);
  decoder.require_full_attention();
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, granite_attention(decoder.config()));
    decoder.add_moe(layer, granite_moe(decoder));
  }
  finish_granite(decoder);
}

void describe_granite_hybrid(const Blueprint& blueprint) {
  Decoder decoder = granite_decoder(blueprint);
  const Setting& config = decoder.config();
  decoder.require_full_attention({"mamba", "linear_attention"});
  AttentionStyle attention = granite_attention(config);
  const Setting positions = config["position_embedding_type"];
  if (!positions || !is_one_of(positions, {"rope"}, {"nope"})) attention.rope = Rope{};
  const int width = read_size(config["shared_intermediate_size"]);
  std::optional<MoeStyle> moe;
  if (config["num_local_experts"].as<int>() != 0) {
    moe = granite_moe(decoder);
    moe->shared_width = width;
    moe->shared = "shared_mlp";
  }
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const Setting type = decoder.of_layer(config["layer_types"] | config["layers_block_type"], layer);
    if (!type || is_one_of(type, {"mamba", "linear_attention"}, {"attention", "full_attention"})) {
      const View input = decoder.start_layer(layer);
      decoder.add_to_residual(decoder.mamba(decoder.name_in(layer, "mamba"), granite_mamba(config), input));
    } else {
      decoder.add_attention(layer, attention);
    }
    if (moe) {
      decoder.add_moe(layer, *moe);
    } else {
      decoder.add_mlp(layer, width, {.gating = decoder.silu(), .layout = MlpLayout::kInputAndOutput}, "shared_mlp");
    }
  }
  finish_granite(decoder);
}

}  // namespace nybble
