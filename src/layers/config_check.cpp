#include "layers/config_check.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/json_value.h"
#include "base/strings.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/fields.h"

namespace nybble {
namespace {

// Keys that change a decoder's answer in transformers or vLLM, or in the code of a model that borrows a family's name,
// with the values under which they change nothing.
constexpr std::string_view kNeutralValues = R"({
  "is_causal": [true], "use_bidirectional_attention": [false], "is_encoder_decoder": [false],
  "per_layer_config": [{}], "pruned_heads": [{}],
  "transformers_weights": ["model.safetensors", "model.safetensors.index.json"],
  "dual_chunk_attention_config": [{}], "attention_chunk_size": [], "index_topk": [], "llama_4_scaling": [],
  "rswa_window": [], "use_index_cache": [false],
  "num_kv_shared_layers": [0], "kv_sharing_modes": [], "attention_output_gate": [false], "attn_output_gate": [false],
  "attention_multiplier": [], "query_pre_attn_scalar": [], "attn_logit_softcapping": [0], "clip_qkv": [],
  "embedding_multiplier": [1], "residual_multiplier": [1], "scale_emb": [1], "scale_depth": [],
  "logit_scale": [1], "logits_scaling": [1], "final_logit_softcapping": [0],
  "attention_bias": [false], "mlp_bias": [false], "bias": [false], "qkv_bias": [false],
  "qk_norm": [false], "use_qk_norm": [false], "use_gemma_norm": [false], "swiglu_limit": [], "swiglu_alpha": [],
  "rope_interleave": [false], "rope_interleaved": [false], "rope_traditional": [false],
  "scoring_func": ["softmax"], "routed_scaling_factor": [1],
  "norm_topk_prob": [true], "n_group": [1], "n_shared_experts": [0], "shared_expert_intermediate_size": [0],
  "head_dtype": ["model", "float32", "bfloat16"], "moe_router_dtype": ["float32", "bfloat16"]
})";

// Nothing reads a decoder's key that stands beside the decoder's object, so it may only repeat what is inside.
void check_wrapper(const Setting& wrapper, const Setting& text, const Setting& allowed) {
  std::vector<std::string_view> known = {"dtype", "torch_dtype"};
  const auto entries = wrapper.entries();
  for (const auto& [key, value] : entries) {
    const bool may_repeat = allowed[key] || key.starts_with("rope_") || key == "partial_rotary_factor";
    if (!may_repeat) continue;
    const bool repeats = value.json() == (text[key] | text["rope_parameters"][key]).json();
    if (!repeats && allowed[key]) require_among(value, allowed[key]);
    if (repeats || allowed[key]) known.emplace_back(key);
  }
  refuse_unknown_model_keys(wrapper, known);
}

}  // namespace

void refuse_unknown_model_keys(const Setting& object, const std::vector<std::string_view>& known) {
  refuse_unknown_keys(object, known);
  for (const auto& [key, value] : object.entries()) {
    const std::string name = fmt::format("_{}_", ascii_lower(key));
    const bool is_of_rope = name.find("_rope_") != std::string::npos || name.find("rotary") != std::string::npos;
    if (is_of_rope && !is_unset(value) && std::ranges::count(known, key) == 0)
      value.reject("speaks of RoPE, and is not supported here");
  }
}

void require_among(const Setting& setting, const Setting& values) {
  const Json value = setting.is_string() ? Json(setting.keyword()) : setting.json();
  if (!setting || std::ranges::count(values.json(), value) > 0) return;
  constexpr size_t kMaxShown = 60;
  const std::string shown = setting.json().dump(-1, ' ', true);
  setting.reject(
      fmt::format("is {}, which is not supported for this family; if the model is right without it, set it to null "
                  "with --hf-overrides",
                  shown.size() > kMaxShown ? "set" : shown));
}

void check_config(const Setting& config, const ConfigRules& rules) {
  Json table = parse_json(kNeutralValues, "the neutral values");
  table.update(parse_json(rules.fixed, "the family's fixed values"));
  const std::vector<std::string> read = split_list(rules.reads);
  for (const std::string& key : read) table.erase(key);
  const Setting allowed(std::move(table), "");

  const Setting text = text_config(config);
  std::vector<std::string_view> known = {"dtype",        "torch_dtype", "rope_parameters",
                                         "rope_scaling", "rope_theta",  "partial_rotary_factor"};
  known.insert(known.end(), read.begin(), read.end());
  const auto entries = allowed.entries();
  for (const auto& [key, values] : entries) {
    require_among(text[key], values);
    known.emplace_back(key);
  }
  refuse_unknown_model_keys(text, known);
  for (const Setting& wrapper : {config, config["thinker_config"]}) {
    if (&wrapper.json() != &text.json()) check_wrapper(wrapper, text, allowed);
  }
}

bool is_null_in(const Setting& object, const char* key) {
  return object.json().contains(key) && object.json()[key].is_null();
}

bool is_not_turned_off(const Setting& object, const char* key) {
  return object[key].value_or(!is_null_in(object, key));
}

}  // namespace nybble
