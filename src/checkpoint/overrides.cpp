#include "checkpoint/overrides.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

// Each row is one setting. A slash leads into an object.
constexpr auto kModelSpellings = std::to_array<std::string_view>({
    "dtype, torch_dtype",
    "n_routed_experts, num_experts, num_local_experts",
    "num_experts_per_tok, experts_per_token, top_k_experts",
    "moe_intermediate_size, expert_intermediate_size",
    "num_nextn_predict_layers, num_mtp_layers",
    "mlp_layer_types, moe_layer_freq",
    "layer_types, sparse_attention_config/sparse_attention_freq, full_attention_interval",
    "index_n_heads, sparse_attention_config/sparse_num_index_heads",
    "index_head_dim, sparse_attention_config/sparse_index_dim",
    "index_block_size, sparse_attention_config/sparse_block_size",
    "index_topk_blocks, sparse_attention_config/sparse_topk_blocks",
    "index_local_blocks, sparse_attention_config/sparse_local_block",
    "rope_theta, rope_scaling/rope_theta, rope_parameters/rope_theta",
    "rope_scaling/rope_type, rope_scaling/type, rope_parameters/rope_type, rope_parameters/type",
    "partial_rotary_factor, rope_scaling/partial_rotary_factor, rope_parameters/partial_rotary_factor",
    ("original_max_position_embeddings, rope_scaling/original_max_position_embeddings, "
     "rope_parameters/original_max_position_embeddings"),
});

// Inside quantization_config. A row holds for one method, since `format` means something else to each.
constexpr auto kQuantizationSpellings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"round", "block_name_to_quantize, to_quant_block_names"},
    {"round", "packing_format, backend"},
    {"awq", "bits, w_bit"},
    {"awq", "group_size, q_group_size"},
    {"awq", "version, format"},
    {"fp8", "modules_to_not_convert, ignored_layers"},
    {"gptq", "checkpoint_format, format"},
    {"modelopt", "exclude_modules, ignore, quantization/exclude_modules"},
    {"modelopt", "kv_cache_quant_algo, kv_cache_scheme, quantization/kv_cache_quant_algo"},
    {"quark", "pack_method, export/pack_method"},
});

// The object at a path such as "a/b", or nullptr.
Json* object_at(Json& root, std::string_view path) {
  Json* object = &root;
  while (!path.empty()) {
    const size_t end = std::min(path.find('/'), path.size());
    const auto inner = object->find(std::string(path.substr(0, end)));
    if (inner == object->end() || !inner->is_object()) return nullptr;
    object = &*inner;
    path.remove_prefix(std::min(end + 1, path.size()));
  }
  return object;
}

// The object that a path's last key would stand in, and that key.
std::pair<Json*, std::string> place_of(Json& root, std::string_view path) {
  const size_t slash = path.rfind('/');
  return {object_at(root, slash == std::string_view::npos ? "" : path.substr(0, slash)),
          std::string(path.substr(slash + 1))};
}

Json take(Json& root, std::string_view path) {
  const auto [object, key] = place_of(root, path);
  if (object == nullptr || !object->contains(key)) return nullptr;
  Json value = std::move((*object)[key]);
  object->erase(key);
  return value;
}

void drop_other_spellings(Json& config, Json& changes, std::string_view row) {
  const std::vector<std::string> spellings = split_list(row);
  const auto is_changed = [&](const std::string& path) {
    const auto [object, key] = place_of(changes, path);
    return object != nullptr && object->contains(key);
  };
  if (std::ranges::none_of(spellings, is_changed)) return;
  for (const std::string& path : spellings) take(config, path);
}

std::string keyword_in(const Json& object, const char* key, const char* other_key) {
  for (const char* name : {key, other_key}) {
    if (object.contains(name) && object[name].is_string()) return ascii_lower(object[name].get<std::string>());
  }
  return "";
}

// Leaves one RoPE object in the file and one in the changes, under the name that the changes use.
void unite_rope(Json& config, Json& changes) {
  if (!changes.contains("rope_scaling") && !changes.contains("rope_parameters")) return;
  const bool is_scaling = !changes.value("rope_scaling", Json()).is_null() || !changes.contains("rope_parameters");
  const char* name = is_scaling ? "rope_scaling" : "rope_parameters";
  Json change = take(changes, "rope_parameters");
  if (const Json scaling = take(changes, "rope_scaling"); scaling.is_object() && change.is_object()) {
    change.update(scaling);
  } else if (is_scaling) {
    change = scaling;
  }
  if (change.is_null()) change = {{"rope_type", "default"}};
  if (!change.is_object()) fail("--hf-overrides: {} must be an object", name);

  const Json parameters = take(config, "rope_parameters");
  const Json scaling = take(config, "rope_scaling");
  const Json& old = scaling.is_object() && !scaling.empty() ? scaling : parameters;
  const std::string kind = keyword_in(change, "rope_type", "type");
  Json kept = old.is_object() && (kind.empty() || kind == keyword_in(old, "rope_type", "type")) ? old : Json::object();
  for (const char* key : {"rope_theta", "partial_rotary_factor", "mrope_section"}) {
    if (old.contains(key)) {
      kept[key] = old[key];
    } else if (parameters.contains(key) && !config.contains(key)) {
      kept[key] = parameters[key];
    }
  }
  config[name] = std::move(kept);
  changes[name] = std::move(change);
}

void unite_quantization(Json& config, Json& changes) {
  if (!changes.contains("quantization_config")) return;
  Json older = take(config, "compression_config");
  if (!older.is_null() && config.value("quantization_config", Json()).is_null())
    config["quantization_config"] = std::move(older);
  Json* old = object_at(config, "quantization_config");
  Json* change = object_at(changes, "quantization_config");
  if (old == nullptr || change == nullptr) return;
  const std::string method = keyword_in(*old, "quant_method", "quant_method");
  for (const auto& [word, row] : kQuantizationSpellings) {
    if (method.find(word) != std::string::npos) drop_other_spellings(*old, *change, row);
  }
}

void apply_to_object(Json& config, Json changes);

bool is_by_layer_type(const Json& object, const char* key) {
  return object.contains(key) && (object[key].contains("full_attention") || object[key].contains("sliding_attention"));
}

// Takes out what is said of the RoPE of one of Gemma's layer types, as if it were a model's only one.
Json take_rope_of(Json& object, const std::string& type) {
  const bool is_full = type == "full_attention";
  Json own = Json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (is_by_layer_type(object, key) && object[key].contains(type)) {
      own["rope_parameters"] = take(object[key], type);
      if (object[key].empty()) object.erase(key);
    } else if (is_full && object.contains(key) && !is_by_layer_type(object, key)) {
      own[key] = take(object, key);
    }
  }
  const char* theta = is_full ? "rope_theta" : "rope_local_base_freq";
  if (object.contains(theta)) own["rope_theta"] = take(object, theta);
  return own;
}

// Where the file or the changes have a RoPE for each layer type, both types end up inside rope_parameters.
void apply_to_ropes_by_layer_type(Json& config, Json& changes) {
  const auto has_types = [](const Json& object) {
    return is_by_layer_type(object, "rope_parameters") || is_by_layer_type(object, "rope_scaling");
  };
  if (!has_types(config) && !has_types(changes)) return;
  Json by_type = Json::object();
  for (const char* type : {"sliding_attention", "full_attention"}) {
    Json own = take_rope_of(config, type);
    apply_to_object(own, take_rope_of(changes, type));
    Json rope = Json::object();
    if (own.contains("rope_theta")) rope["rope_theta"] = own["rope_theta"];
    for (const char* key : {"rope_parameters", "rope_scaling"}) {
      if (own.contains(key) && own[key].is_object()) rope.update(own[key]);
    }
    if (!rope.empty()) by_type[type] = std::move(rope);
  }
  config["rope_parameters"].merge_patch(by_type);
}

// transformers saves the per_layer_config that it derived from Gemma 4's keys for the heads of full attention.
void apply_to_global_heads(Json& config, const Json& changes) {
  Json* per_layer = object_at(config, "per_layer_config");
  if (per_layer == nullptr) return;
  for (const auto& [global, own] :
       {std::pair("global_head_dim", "head_dim"), std::pair("num_global_key_value_heads", "num_key_value_heads")}) {
    for (Json& layer : *per_layer) {
      if (changes.contains(global) && layer.is_object()) layer[own] = changes[global];
    }
  }
}

void apply_to_object(Json& config, Json changes) {
  apply_to_ropes_by_layer_type(config, changes);
  apply_to_global_heads(config, changes);
  unite_rope(config, changes);
  unite_quantization(config, changes);
  // transformers saves the layer_types that it derived from Qwen's two keys.
  for (const char* key : {"use_sliding_window", "max_window_layers"}) {
    if (config.contains(key) && changes.contains(key) && config[key] != changes[key]) config.erase("layer_types");
  }
  for (const std::string_view row : kModelSpellings) drop_other_spellings(config, changes, row);
  config.merge_patch(changes);
  // For these, null means "none" or "no", and an absent key has another default.
  for (const char* key : {"sliding_window", "norm_topk_prob", "rope_interleave"}) {
    if (changes.contains(key) && changes[key].is_null()) config[key] = nullptr;
  }
}

// Whether a key at the top of a config with towers is about the whole, and so says nothing about the language model.
bool is_of_the_wrapper(const std::string& key) {
  constexpr std::array kKeys = {"architectures", "model_type",   "auto_map",      "thinker_config",
                                "vision_config", "audio_config", "talker_config", "token2wav_config"};
  return std::ranges::count(kKeys, key) > 0;
}

// Settings that may stand in either object. The readers look at the top first.
bool is_of_either(const std::string& key) {
  constexpr std::array kKeys = {"dtype", "torch_dtype", "quantization_config", "tie_word_embeddings"};
  return std::ranges::count(kKeys, key) > 0;
}

}  // namespace

void apply_overrides(Json& config, Json changes) {
  Json own = Json::object();  // what the changes say of the language model by name
  for (const char* path : {"text_config", "thinker_config/text_config", "transformer_layer_config"}) {
    if (object_at(changes, path) != nullptr) own.update(take(changes, path));
  }
  if (Json* thinker = object_at(changes, "thinker_config"); thinker != nullptr && thinker->empty())
    changes.erase("thinker_config");
  for (Json* part : {&changes, &own}) {
    if (part->contains("compression_config") && !part->contains("quantization_config"))
      (*part)["quantization_config"] = take(*part, "compression_config");
  }

  Json* text = nullptr;
  for (const char* path : {"transformer_layer_config", "text_config", "thinker_config/text_config"}) {
    if (Json* found = object_at(config, path)) text = found;
  }
  if (text == nullptr) {
    changes.update(own);
    return apply_to_object(config, std::move(changes));
  }
  Json inner = Json::object();
  Json outer = Json::object();
  const auto send = [&](const std::string& key, const Json& value, bool from_top) {
    const auto has_it = [&](const Json& object) { return !object.value(key, Json()).is_null(); };
    const bool is_quantization = key == "quantization_config";
    if (from_top && is_of_the_wrapper(key)) {
      outer[key] = value;
      return;
    }
    if (!is_quantization || has_it(*text)) inner[key] = value;
    if (is_quantization ? has_it(config) || !has_it(*text) : is_of_either(key) || (has_it(config) && from_top))
      outer[key] = value;
  };
  for (const auto& [key, value] : changes.items()) send(key, value, true);
  for (const auto& [key, value] : own.items()) send(key, value, false);
  apply_to_object(*text, std::move(inner));
  apply_to_object(config, std::move(outer));
}

}  // namespace nybble
