// Most settings have two keys: the published one, and the one that transformers saves.

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"
#include "models/towers.h"

namespace nybble {
namespace {

constexpr ConfigRules kMinimaxRules = {.defaults = R"({"max_position_embeddings": 524288, "rope_theta": 5000000})",
                                       .reads = "swiglu_alpha, swiglu_limit, routed_scaling_factor, rotary_dim",
                                       .fixed = R"({
      "scoring_func": ["sigmoid"], "use_routing_bias": [true], "n_shared_experts": [1], "use_gemma_norm": [true],
      "qk_norm": [true], "use_qk_norm": [true], "qk_norm_type": ["per_head"]
    })"};

// transformers and vLLM go by partial_rotary_factor alone. Without that they rotate every channel, against rotary_dim.
void check_rotary_dim(const Setting& config) {
  constexpr const char* kShare = "partial_rotary_factor";
  const Setting share = config[kShare] | config["rope_parameters"][kShare] | config["rope_scaling"][kShare];
  const int head_dim = read_size(config["head_dim"], 128);
  if (!share && config["rotary_dim"].value_or(head_dim) != head_dim)
    config["rotary_dim"].reject("is not head_dim, so partial_rotary_factor must say how much of a head rotates");
}

BlockIndex index_of(const Decoder& decoder, int layer) {
  const Setting& config = decoder.config();
  const Setting sparse = config["sparse_attention_config"];
  const Setting type = decoder.of_layer(config["layer_types"], layer);
  const bool indexed =
      type ? is_one_of(type, {"indexed_attention", "minimax_m3_sparse"}, {"full_attention", "attention"})
           : decoder.of_layer(sparse["sparse_attention_freq"], layer).value_or(0) != 0;
  if (!indexed) return {};
  if (!sparse["use_sparse_attention"].value_or(true))
    sparse["use_sparse_attention"].reject("is false, but some layers are listed as sparse");
  if (decoder.of_layer(sparse["sparse_disable_index_value"], layer).value_or(1) == 0)
    sparse["sparse_disable_index_value"].reject("must be 1 for every sparse layer");
  require_keyword(sparse["sparse_score_type"], "max");
  if (sparse["sparse_init_block"].value_or(0) != 0) sparse["sparse_init_block"].reject("must be 0");
  const Setting heads = sparse["sparse_num_index_heads"] | config["index_n_heads"];
  if (heads && heads.as<int>() != (config["num_key_value_heads"] | config["num_attention_heads"]).as<int>())
    heads.reject("must equal num_key_value_heads");
  const Setting local = sparse["sparse_local_block"] | config["index_local_blocks"];
  const int kept = read_size(sparse["sparse_topk_blocks"] | config["index_topk_blocks"], 16, 1024);
  return {.dim = read_size(sparse["sparse_index_dim"] | config["index_head_dim"], 128, 256),
          .block = read_size(sparse["sparse_block_size"] | config["index_block_size"], 128),
          .kept_blocks = kept,
          .local_blocks = local.value_or(1) == 0 ? 0 : read_size(local, 1, kept)};
}

bool has_experts(const Decoder& decoder, int layer) {
  const Setting type = decoder.of_layer(decoder.config()["mlp_layer_types"], layer);
  return type ? is_one_of(type, {"sparse"}, {"dense"})
              : decoder.of_layer(decoder.config()["moe_layer_freq"], layer).value_or(1) != 0;
}

}  // namespace

void describe_minimax_m3(const Blueprint& blueprint) {
  describe_minimax_vision(blueprint);
  Decoder decoder(blueprint, {.head_dim = 128, .norm_offset = 1, .wrapper = "language_model", .rules = kMinimaxRules});
  const Setting& config = decoder.config();
  decoder.require_full_attention({"indexed_attention", "minimax_m3_sparse"});
  refuse_unknown_model_keys(config["sparse_attention_config"]);
  check_rotary_dim(config);
  MoeStyle moe{.routing = decoder.read_routing(),
               .width = read_size(config["intermediate_size"]),
               .shared_width = read_size(config["shared_intermediate_size"], 3072),
               .mlp = {decoder.clamped_swiglu()},
               .choice_bias = true,
               .module = "block_sparse_moe"};
  moe.routing.scoring = Scoring::kSigmoid;
  moe.routing.factor = read_positive(config["routed_scaling_factor"], 2);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, {.head_norms = true, .index = index_of(decoder, layer)});
    if (has_experts(decoder, layer)) {
      decoder.add_moe(layer, moe);
    } else {
      decoder.add_mlp(layer, read_size(config["dense_intermediate_size"], 12288), moe.mlp);
    }
  }
  decoder.finish();
}

}  // namespace nybble
