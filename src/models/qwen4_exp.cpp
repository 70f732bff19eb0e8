// The text path of Qwen3.8-Flash-Next: Qwen3.5-MoE with gated residual streams in place of its norms, an indexer in its
// layers of attention, and n-gram tables.

#include <set>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

// As in transformers, the state is fp32 even where mamba_ssm_dtype allows less. The tables' type is what is stored.
constexpr ConfigRules kQwen4Rules = {
    .defaults = R"({"max_position_embeddings": 32768})",
    .reads = "attention_bias, shared_expert_intermediate_size, norm_topk_prob",
    .fixed = R"({"attn_output_gate": [true], "output_gate_type": ["silu", "sigmoid"], "indexer_kv_heads": [1],
                 "mamba_ssm_dtype": ["float32", "bfloat16", "float16"],
                 "ple_embedding_dtype": ["float32", "bfloat16", "float16", "float8_e4m3fn"]})"};

}  // namespace

void describe_qwen4_exp(const Blueprint& blueprint) {
  Decoder decoder(blueprint, {.head_dim = 256,
                              .norm_offset = 1,
                              .wrapper = "model",
                              .rules = kQwen4Rules,
                              .body = blueprint.has_towers() ? "model.language_model." : "model.",
                              .names = {.final_norm = "hyper_connection_mixer"}});
  const Setting& config = decoder.config();
  decoder.require_full_attention({"linear_attention", "indexed_attention", "qwen_sparse_attention"});
  MoeStyle moe{.routing = decoder.read_routing(),
               .width = read_size(config["moe_intermediate_size"]),
               .shared_width = read_size(config["shared_expert_intermediate_size"]),
               .mlp = {decoder.silu()},
               .gates_shared = true};
  moe.routing.renormalizes = is_not_turned_off(config, "norm_topk_prob");
  const bool bias = config["attention_bias"].value_or(false);
  std::set<int> with_ngrams;
  for (const Setting& from_one : config["ple_layer_ids"].items()) with_ngrams.insert(read_size(from_one) - 1);

  const auto add_layer = [&](int layer, bool is_recurrent) {
    decoder.add_between_gated_streams(layer, "attn", [&](const View& input) {
      if (is_recurrent) return decoder.add_to_residual(decoder.delta_net(layer, DeltaNetLayout::kApart, input));
      const AttentionStyle style = {.qkv_bias = bias,
                                    .output_bias = bias,
                                    .head_norms = true,
                                    .gate = OutputGate::kAfterQueries,
                                    .chosen_tokens = decoder.choose_by_group_means(layer, input)};
      decoder.add_to_residual(decoder.attention(layer, style, input));
    });
    decoder.add_between_gated_streams(layer, "mlp", [&](const View& input) { decoder.add_experts(layer, moe, input); });
  };
  decoder.start_streams();
  for (int layer = 0, tables = 0; layer < decoder.layers(); ++layer) {
    if (with_ngrams.contains(layer)) decoder.add_ngrams(layer, tables++);
    const Setting type = decoder.of_layer(config["layer_types"], layer);
    add_layer(layer, type ? type.keyword() == "linear_attention"
                          : (layer + 1) % read_size(config["full_attention_interval"], 4) != 0);
  }
  decoder.finish_gated_streams();
  decoder.finish({.without_norm = true});
  decoder.add_qwen_mtp([&](int layer) { add_layer(layer, false); });
}

}  // namespace nybble
