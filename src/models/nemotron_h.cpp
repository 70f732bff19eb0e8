// Nemotron-H, which includes Nemotron Nano 2 and Nemotron 3. A layer is one norm and one mixer: Mamba-2, attention
// without RoPE, an MLP without a gate, or DeepSeek-V3's choice among such MLPs.

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr std::string_view kNemotronReads =
    "scoring_func, routed_scaling_factor, norm_topk_prob, n_group, n_shared_experts, mamba_ssm_cache_dtype";
constexpr std::string_view kNemotronFixed = R"({
  "mlp_hidden_act": ["relu2"], "mamba_hidden_act": ["silu", "swish"], "mamba_proj_bias": [false]
})";

// A letter for each layer, as in the published configs. transformers saves a list of names instead.
std::string read_pattern(const Setting& names, const Setting& letters) {
  if (!names) {
    const auto pattern = letters.as<std::string>();
    if (pattern.empty() || pattern.find_first_not_of("M*-E") != std::string::npos)
      letters.reject("must have one of M, *, - and E for each layer");
    return pattern;
  }
  std::string pattern;
  for (const Setting& name : names.items()) {
    if (is_one_of(name, {"mlp", "moe"}, {"mamba", "linear_attention", "attention", "full_attention"})) {
      pattern += name.keyword() == "moe" ? 'E' : '-';
    } else {
      pattern += name.keyword() == "mamba" || name.keyword() == "linear_attention" ? 'M' : '*';
    }
  }
  if (pattern.empty()) names.reject("lists no layer");
  return pattern;
}

MambaConfig nemotron_mamba(const Setting& config) {
  return {.heads = config["mamba_num_heads"],
          .head_dim = config["mamba_head_dim"],
          .groups = config["mamba_n_groups"] | config["n_groups"],
          .state_dim = config["ssm_state_size"],
          .taps = config["mamba_d_conv"] | config["conv_kernel"],
          .time_limits = config["mamba_dt_limit"] | config["time_step_limit"],
          .biased = config["use_bias"].value_or(false),
          .conv_biased = (config["mamba_conv_bias"] | config["use_conv_bias"]).value_or(true)};
}

MoeStyle nemotron_moe(const Decoder& decoder) {
  const Setting& config = decoder.config();
  MoeStyle moe = decoder.deepseek_moe(Scoring::kSigmoid);
  if (config["n_shared_experts"].value_or(1) != 1) config["n_shared_experts"].reject("must be 1 in this family");
  moe.shared_width = read_size(config["moe_shared_expert_intermediate_size"]);
  moe.module = "mixer";
  moe.mlp.layout = MlpLayout::kUngated;
  if (config["moe_latent_size"]) moe.mlp.hidden_size = read_size(config["moe_latent_size"]);
  return moe;
}

void add_mixer(Decoder& decoder, int layer, char kind) {
  const std::string name = decoder.name_in(layer, "mixer");
  const View input = decoder.start_layer(layer);
  if (kind == 'E') {
    decoder.add_experts(layer, nemotron_moe(decoder), input);
  } else if (kind == 'M') {
    decoder.add_to_residual(decoder.mamba(name, nemotron_mamba(decoder.config()), input));
  } else if (kind == '*') {
    decoder.add_to_residual(decoder.attention(layer, {.rope = Rope{}}, input));
  } else {
    const int width = read_size(decoder.config()["intermediate_size"]);
    decoder.add_to_residual(decoder.mlp(name, width, {.layout = MlpLayout::kUngated}, input));
  }
}

}  // namespace

void describe_nemotron_h(const Blueprint& blueprint) {
  const Setting& file = blueprint.checkpoint.config();
  const Setting names = file["layer_types"] | file["layers_block_type"];
  const std::string pattern = read_pattern(names, file["hybrid_override_pattern"]);
  const std::string defaults = fmt::format(
      R"({{"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "n_groups": 8, "topk_group": 1,
           "mtp_hybrid_override_pattern": "*E", "num_hidden_layers": {}}})",
      pattern.size());
  Decoder decoder(blueprint, {.head_dim = 128,
                              .rules = {defaults, kNemotronReads, kNemotronFixed},
                              .body = "backbone.",
                              .names = {"embeddings", "norm_f", "norm", "mixer", "layer_norm_epsilon"}});
  const Setting& config = decoder.config();
  decoder.require_full_attention({"mamba", "linear_attention", "mlp", "moe"});
  if (std::ssize(pattern) < decoder.layers()) (names | file["hybrid_override_pattern"]).reject("lists too few layers");
  for (int layer = 0; layer < decoder.layers(); ++layer) add_mixer(decoder, layer, pattern[layer]);
  decoder.finish();
  if (!blueprint.with_mtp) return;

  const std::string of_mtp = read_pattern(config["mtp_layers_block_type"], config["mtp_hybrid_override_pattern"]);
  if (of_mtp.size() > 64 || of_mtp.find('M') != std::string::npos) {
    (config["mtp_layers_block_type"] | config["mtp_hybrid_override_pattern"])
        .reject("has a Mamba layer or over 64 layers, which a drafter cannot have");
  }
  decoder.add_nemotron_mtp(static_cast<int>(of_mtp.size()),
                           [&](int layer) { add_mixer(decoder, layer, of_mtp[layer - decoder.layers()]); });
}

}  // namespace nybble
