// The fields of each producer's config classes that no dialect applies: those that are refused, and those whose names
// would have them refused although they are applied or harmless.

#include "checkpoint/dialects/fields.h"
#include "checkpoint/dialects/names.h"

namespace nybble {
namespace {

using Keys = std::vector<std::string_view>;

// auto-round leaves its own keys in the config, whichever method it exports to.
Keys with_auto_round_keys(Keys keys) {
  keys.insert(keys.end(), {"data_type", "act_data_type", "scale_dtype", "static_kv_dtype", "static_attention_dtype"});
  return keys;
}

void refuse_double_quantization(const Setting& layer) {
  for (const char* key : {"super_bits", "super_group_size"}) refuse_if_set(layer[key], "quantizes the scales");
}

// Those keys, under a method that has one scheme for all its layers.
void check_auto_round_export(const Setting& config) {
  refuse_double_quantization(config);
  for (const auto& [name, layer] : config["extra_config"].entries()) {
    if (layer["bits"].value_or(0) < 16) layer.reject("gives a layer a scheme of its own, which needs auto-round");
  }
}

// GPTQModel writes both GPTQ and AWQ, and lets `dynamic` change these for each layer.
void check_integer_layer(const Setting& layer) {
  refuse_unknown_keys(layer, with_auto_round_keys({"pack_dtype"}));
  require_one_of(layer["pack_dtype"], {"int32"});
  require_one_of(layer["data_type"], {"int", "int_sym", "int_asym"});
  refuse_if_set(layer["adapter"], "adds a low-rank branch");
  refuse_if_set(layer["activation"], "rounds the inputs of integer weights");
  if (layer["act_bits"].value_or(16) < 16)
    layer["act_bits"].reject("rounds the inputs of integer weights, which is not supported");
}

void check_integer_method(const Setting& config, std::string_view method) {
  check_integer_layer(config);
  check_auto_round_export(config);
  require_one_of(config["method"], {method});
  if (config["backend"].keyword() == "llm-awq")
    config["backend"].reject("is 'llm-awq', a packing that is not supported");
  for (const auto& [pattern, layer] : config["dynamic"].entries()) {
    if (!pattern.starts_with("-:")) check_integer_layer(layer);
  }
}

// Quark adds this object under the methods awq and fp8 too.
void check_quark_export(const Setting& settings) {
  refuse_unknown_keys(settings);
  require_one_of(settings["weight_format"], {"real_quantized"});
}

void check_quark_spec(const Setting& stages) {
  for (const Setting& spec : stages.items()) {
    refuse_unknown_keys(spec, {"dtype", "mx_element_dtype"});
    require_one_of(spec["scale_type"], {"float", "float32", "float16", "bfloat16", "pof2", "float8_e8m0fnu"});
    if (stages.items().size() == 1) refuse_if_set(spec["is_scale_quant"], "quantizes the scales of no other stage");
  }
}

void check_quark_layer(const Setting& layer) {
  refuse_unknown_keys(layer);
  check_quark_spec(layer["weight"]);
  check_quark_spec(layer["input_tensors"]);
  for (const Setting& spec : layer["output_tensors"].items()) refuse_unknown_keys(spec, {"dtype", "mx_element_dtype"});
  for (const Setting& spec : layer["weight"].items())
    refuse_if_set(spec["is_dynamic"] | spec["dynamic"], "rounds weights at run time");
}

void check_compressed_format(const Setting& format) {
  require_one_of(format, {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision",
                          "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized",
                          "dense", "fakequant"});
}

void check_compressed_args(const Setting& args) {
  refuse_unknown_keys(args, {"scale_dtype", "zp_dtype"});
  for (const char* key : {"sub_block_structure", "scale_block_structure"})
    refuse_if_set(args[key], "divides the blocks of a codebook");
  if (!args["symmetric"].value_or(true)) require_one_of(args["zp_dtype"], {"int8", "int16", "int32"});
}

void check_modelopt_layer(const Setting& layer, const Keys& known) {
  refuse_unknown_keys(layer, known);
  refuse_if_set(layer["has_zero_point"], "gives floats a zero point");
  refuse_if_set(layer["lora_rank"], "adds a low-rank branch");
  refuse_if_set(layer["weight_scale_encoding"], "compresses the block scales");
  for (const char* key : {"packing", "block_payload_bytes"}) refuse_if_set(layer[key], "describes ggml's blocks");
}

// Under fp8 and mxfp8. Where ModelOpt made them, its settings stand beside those of the method, and may name no other
// layers.
void check_nvfp4_experts(const Setting& config, std::string_view method) {
  require_one_of(config["moe_quant_algo"], {"nvfp4"});
  require_one_of(config["moe_quant_format"], {"nvfp4-pack-quantized"});
  require_one_of(config["quant_algo"], {method, "mixed_precision"});
  if (config["group_size"].value_or(16) != 16) config["group_size"].reject("must be 16 for NVFP4");
  for (const auto& [name, layer] : config["quantized_layers"].entries()) {
    check_modelopt_layer(layer, {"quant_algo"});
    require_one_of(layer["quant_algo"], {"nvfp4"});
    if (!is_routed_expert(name + ".")) layer.reject("is no routed expert, and moe_quant_algo covers those alone");
  }
}

}  // namespace

void check_auto_round_fields(const Setting& config) {
  refuse_unknown_keys(config, with_auto_round_keys({"rotation_config", "spinquant_config"}));
  refuse_double_quantization(config);
  require_one_of(config["fmt"], {"e4m3"});
  refuse_if_set(config["regex_config"], "holds overrides that belong in extra_config");
  for (const char* overrides : {"extra_config", "dynamic"}) {
    for (const auto& [name, layer] : config[overrides].entries()) {
      if (name.starts_with("-:")) continue;
      refuse_unknown_keys(layer, with_auto_round_keys({}));
      refuse_double_quantization(layer);
    }
  }
  refuse_unknown_keys(config["rotation_config"], {"algorithm", "hadamard_type", "allow_online_rotation"});
  refuse_unknown_keys(config["spinquant_config"],
                      {"algorithm", "rotation_size", "online_r1_rotation", "trainable_rotation", "dtype"});
}

void check_awq_fields(const Setting& config) {
  check_integer_method(config, "awq");
  check_quark_export(config["export"]);
  require_one_of(config["pack_method"] | config["export"]["pack_method"], {"reorder"});
}

void check_gptq_fields(const Setting& config) { check_integer_method(config, "gptq"); }

void check_compressed_tensors_fields(const Setting& config) {
  refuse_unknown_keys(config, {"transform_config"});
  check_compressed_format(config["format"]);
  refuse_if_set(config["moe_sparsity_config"], "prunes experts layer by layer");
  refuse_if_set(config["quantization_config"], "nests the settings");
  refuse_unknown_keys(config["sparsity_config"]);
  const Setting sparsity = config["sparsity_config"]["format"];
  if (sparsity.keyword("dense") != "dense") sparsity.reject("names a sparse format, which is not supported");
  check_compressed_args(config["kv_cache_scheme"]);
  for (const auto& [name, group] : config["config_groups"].entries()) {
    refuse_unknown_keys(group);
    check_compressed_format(group["format"]);
    refuse_if_set(group["output_activations"], "rounds outputs");
    refuse_if_set(group["weights"]["dynamic"], "rounds weights at run time");
    check_compressed_args(group["weights"]);
    check_compressed_args(group["input_activations"]);
  }
  refuse_unknown_keys(config["transform_config"]);
  for (const auto& [name, scheme] : config["transform_config"]["config_groups"].entries()) {
    refuse_unknown_keys(scheme);
    for (const Setting& place : scheme["apply"].items()) refuse_unknown_keys(place);
  }
}

void check_fbgemm_fields(const Setting& config) { refuse_unknown_keys(config); }

void check_fp8_fields(const Setting& config) {
  const std::string method = config["quant_method"].keyword();
  refuse_unknown_keys(config, with_auto_round_keys({"expert_dtype", "store_dtype", "quant_algo", "moe_quant_algo",
                                                    "kv_cache_quant_algo"}));
  require_one_of(config["store_dtype"], {"fp8"});
  refuse_if_set(config["act_per_tensor"], "asks for one dynamic scale over all inputs");
  for (const char* key : {"fmt", "format"}) require_one_of(config[key], {"e4m3", "float8_e4m3fn"});
  require_one_of(config["scale_fmt"], {"float", "ue8m0"});
  refuse_if_set(config["modules_to_convert"], "quantizes embeddings");
  refuse_if_set(config["quantization"], "holds ModelOpt's settings");
  if (config["moe_quant_algo"]) {
    check_nvfp4_experts(config, method);
  } else {
    require_one_of(config["quant_algo"], {method});
    refuse_if_set(config["moe_quant_format"], "has no moe_quant_algo beside it");
    refuse_if_set(config["quantized_layers"], "holds ModelOpt's settings");
  }
  // GPTQModel's weight_scale_inv divides where everyone else's multiplies, so the tensors alone look right.
  for (const char* key : {"weight_scale_semantics", "weight_scale_method"})
    refuse_if_set(config[key], "marks GPTQModel's FP8 layout");
  check_quark_export(config["export"]);
  check_auto_round_export(config);
  for (const char* key : {"data_type", "act_data_type"}) require_one_of(config[key], {"fp", "fp8", "fp8_sym"});
  if (config["act_bits"].value_or(8) != 8) config["act_bits"].reject("must be 8 for FP8");
}

void check_modelopt_fields(const Setting& config) {
  for (const Setting& level : {config, config["quantization"]}) {
    check_modelopt_layer(level, {"quant_algo", "kv_cache_quant_algo"});
    for (const char* layers : {"quantized_layers", "kv_cache_quantized_layers", "config_groups"}) {
      for (const auto& [name, layer] : level[layers].entries()) check_modelopt_layer(layer, {"quant_algo"});
    }
    for (const auto& [name, group] : level["config_groups"].entries()) {
      refuse_if_set(group["output_activations"], "rounds outputs");
      check_compressed_args(group["weights"]);
      check_compressed_args(group["input_activations"]);
    }
  }
}

void check_mxfp4_fields(const Setting& config) { refuse_unknown_keys(config); }

void check_quark_fields(const Setting& config) {
  refuse_unknown_keys(config, {"algo_config", "kv_cache_post_rope"});
  require_one_of(config["quant_mode"], {"eager_mode"});
  check_quark_export(config["export"]);
  check_quark_layer(config["global_quant_config"]);
  for (const char* layers : {"layer_quant_config", "layer_type_quant_config", "kv_cache_quant_config"}) {
    for (const auto& [name, layer] : config[layers].entries()) check_quark_layer(layer);
  }
  refuse_if_set(config["layer_type_quant_config"]["Embedding"], "quantizes embeddings");
  // The other algorithms leave nothing to do at run time, whatever their settings.
  for (const Setting& algorithm : config["algo_config"].items()) {
    if (algorithm["name"].keyword() != "rotation") continue;
    refuse_unknown_keys(algorithm, {"rotation_size", "online_r1_rotation"});
    refuse_unknown_keys(algorithm["online_config"], {"online_rotation_layers", "shared_input_rotation"});
  }
}

}  // namespace nybble
