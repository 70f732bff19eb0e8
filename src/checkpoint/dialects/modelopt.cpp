// NVIDIA ModelOpt: the name of an algorithm, for the model or for each layer.

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "checkpoint/config.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/skip_list.h"

namespace nybble {
namespace {

using enum Element;

Scheme read_scheme(const Setting& layer) {
  const Setting algorithm = layer["quant_algo"];
  const std::string name = algorithm.keyword();
  if (name == "fp8") return {{.element = kE4M3, .shared_rows = 0}, {{kE4M3, ScaleRule::kStatic, 0}}};
  if (name == "fp8_per_channel_per_token") return {{kE4M3}, activation_rounding_named("fp8")};
  if (name == "fp8_pb_wo") {
    const int side = read_size(layer["group_size"], 128);
    return {{.element = kE4M3, .group = side, .shared_rows = side}};
  }
  if (name == "mxfp8") {
    if (layer["group_size"].value_or(kMxBlock) != kMxBlock) layer["group_size"].reject("must be 32 for MXFP8");
    return {mx_format(kE4M3), {{kE4M3, ScaleRule::kRceil}}};
  }
  if (name != "nvfp4" && name != "nvfp4_awq" && name != "w4a16_nvfp4") {
    algorithm.reject(fmt::format("is '{}', an algorithm that is not supported; the FP8, MXFP8 and NVFP4 ones are",
                                 algorithm.as<std::string>()));
  }
  if (layer["group_size"].value_or(kNvBlock) != kNvBlock) layer["group_size"].reject("must be 16 for NVFP4");
  if (name == "w4a16_nvfp4") return {kNvfp4};
  return {kNvfp4, {{.element = kE2M1, .rule = ScaleRule::kTwoLevel, .group = kNvBlock, .least_scale = 0x1p-9F}}};
}

// Some exports name NVFP4 as their algorithm, and say only here that inputs are not rounded.
bool has_weight_only_groups(const Setting& config) {
  const auto groups = config["config_groups"].entries();
  return config["quant_algo"].keyword() == "nvfp4" && !groups.empty() &&
         std::ranges::none_of(groups,
                              [](const auto& group) { return static_cast<bool>(group.second["input_activations"]); });
}

// A wrapped language model has one of two names, depending on the release of transformers that saved it.
std::string in_one_spelling(const std::string& name) {
  constexpr std::string_view kNewer = "model.language_model.";
  if (name.ends_with(".lm_head")) return "lm_head";
  return name.starts_with(kNewer) ? "language_model.model." + name.substr(kNewer.size()) : name;
}

// The keys of quantized_layers that may stand for a module, the closest first: its own names, that of the layer it is
// fused into, the same two for all experts at once, and then its parents.
std::vector<std::string> keys_for(const std::string& module) {
  std::vector<std::string> keys = {module};
  const size_t dot = module.rfind('.');
  if (dot == std::string::npos) return keys;
  const std::string parent = module.substr(0, dot);
  const std::string own = module.substr(dot);
  std::string fused = own;
  if (own == ".q_proj" || own == ".k_proj" || own == ".v_proj") fused = ".qkv_proj";
  if (own == ".gate_proj" || own == ".up_proj") fused = ".gate_up_proj";
  keys.insert(keys.end(), {other_name(module), parent + fused, parent});
  if (const std::string all = parent.substr(0, parent.rfind('.')); all.ends_with(".experts"))
    keys.insert(keys.end(), {all + own, all + fused});
  for (size_t end = parent.rfind('.'); end != std::string::npos && end > 0; end = parent.rfind('.', end - 1))
    keys.push_back(parent.substr(0, end));
  return keys;
}

class ModelOpt : public Dialect {
 public:
  explicit ModelOpt(const Setting& config)
      : config_(config["quantization"].over(config)),
        mixed_(config_["quant_algo"].keyword() == "mixed_precision"),
        weight_only_(has_weight_only_groups(config_)) {
    for (const char* list : {"exclude_modules", "ignore"}) excluded_.add(config_[list], SkipList::Syntax::kParts);
    for (const auto& [name, layer] : config_["quantized_layers"].entries())
      layers_.emplace(in_one_spelling(name), layer);
    if (mixed_ && layers_.empty())
      config_["quantized_layers"].reject("is missing, but the algorithm is MIXED_PRECISION");
  }

  std::vector<std::string> names() const override {
    return {"modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"};
  }

  bool skips(const std::string& module) const override {
    return !layer_config(module)["quant_algo"] || excluded_.matches(module);
  }

  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return excluded_.unmatched(names);
  }

  Scheme declared_scheme(const Module& module) const override {
    const Setting layer = layer_config(module.name);
    if (mixed_ && !layer)
      config_["quantized_layers"].reject(fmt::format("has no entry for {}, which is stored quantized", module.name));
    Scheme scheme = read_scheme(layer);
    if (weight_only_) scheme.activations.reset();
    return scheme;
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    ModuleReader reader(tensors, module, declared_scheme(module));
    Scheme& scheme = reader.scheme();
    reader.codes("weight");
    // Layers that ModelOpt found quantized already keep the name that their scales had.
    reader.scales(reader.first_of({"weight_scale_inv", "weight_scale"}));
    if (scheme.weights.has_outer_scale()) reader.outer_scale(reader.scalar_scale("weight_scale_2"));
    reader.input_scale("input_scale", "input_scale");
    if (reader.has("pre_quant_scale"))
      scheme.transform.prescale = reader.vector("pre_quant_scale", kWideFloats, module.inputs);
    return reader.finish();
  }

  void check_fp8_kv(const std::string& attention) const override {
    check_kv_cache_scheme(config_["kv_cache_quantized_layers"][attention]["quant_algo"] |
                          config_["kv_cache_quant_algo"] | config_["kv_cache_scheme"]);
  }

 private:
  Setting layer_config(const std::string& module) const {
    if (layers_.empty()) return config_;
    for (const std::string& key : keys_for(in_one_spelling(module))) {
      if (const auto found = layers_.find(key); found != layers_.end()) return found->second;
    }
    return mixed_ ? Setting() : config_;
  }

  Setting config_;
  bool mixed_;
  bool weight_only_;
  SkipList excluded_;
  std::map<std::string, Setting> layers_;
};

}  // namespace

std::unique_ptr<Dialect> open_modelopt(const Setting& quantization) { return std::make_unique<ModelOpt>(quantization); }

}  // namespace nybble
