// MiniMax-M2 and its successors before M3: experts in every layer, and one norm over the queries of all heads and one
// over the keys. Their configs declare MTP layers, which are not published.

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr std::string_view kMinimaxM2Fixed = R"({
  "scoring_func": ["sigmoid"], "use_routing_bias": [true], "shared_intermediate_size": [0],
  "use_qk_norm": [true], "qk_norm_type": ["per_layer"], "postnorm": [false],
  "layernorm_full_attention_beta": [1], "layernorm_mlp_beta": [1]
})";

// rotary_dim counts unless partial_rotary_factor is given.
std::string minimax_m2_defaults(const Setting& config) {
  const int head_dim = read_size(config["head_dim"], 128);
  return fmt::format(R"({{"max_position_embeddings": 196608, "rope_theta": 5000000, "partial_rotary_factor": {}}})",
                     read_size(config["rotary_dim"], head_dim, head_dim) / static_cast<double>(head_dim));
}

}  // namespace

void describe_minimax_m2(const Blueprint& blueprint) {
  const std::string defaults = minimax_m2_defaults(blueprint.checkpoint.config());
  Decoder decoder(blueprint, {.head_dim = 128, .rules = {defaults, "rotary_dim", kMinimaxM2Fixed}});
  const Setting& config = decoder.config();
  decoder.require_full_attention();
  for (const Setting& type : config["attn_type_list"].items()) {
    if (type.as<int>() != 1) type.reject("must be 1; MiniMax's lightning attention is not supported");
  }
  MoeStyle moe{.routing = decoder.read_routing(),
               .width = read_size(config["intermediate_size"]),
               .mlp = {decoder.silu()},
               .choice_bias = true,
               .module = "block_sparse_moe"};
  moe.routing.scoring = Scoring::kSigmoid;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, {.joint_norms = true});
    decoder.add_moe(layer, moe);
  }
  decoder.finish();
}

}  // namespace nybble
