// auto-round: integers in GPTQ's or AWQ's tensors and floats in those of compressed-tensors, with
// overrides by name or regular expression.

#include <fmt/core.h>

#include "base/strings.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/dialects/word_layouts.h"

namespace nybble {
namespace {

WordLayout read_layout(const Setting& packing) {
  const std::string name = packing.keyword("auto_round:auto_gptq");
  if (name.ends_with("auto_gptq")) return WordLayout::kGptqV1;
  if (name.ends_with("auto_awq")) return WordLayout::kAwqGemm;
  if (name == "auto_round" || name.ends_with("gptqmodel")) return WordLayout::kGptqV2;
  packing.reject(fmt::format("is '{}', a packing that is not supported; those of auto_gptq and auto_awq are", name));
}

using enum Element;

// The element of a data type such as "mx_fp", "mx_fp8e5m2" or "nv_fp4_with_static_gs".
Element read_float_element(const Setting& type, const Setting& bits) {
  const std::string name = type.keyword();
  const bool known =
      name.starts_with("mx_fp") || name.starts_with("nv_fp") || name == "fp" || name == "fp8" || name == "fp8_sym";
  if (!known) type.reject(fmt::format("is '{}', which is not supported", name));
  if (bits.as<int>() == 4 && !name.starts_with("fp")) return kE2M1;
  if (bits.as<int>() != 8 || name.starts_with("nv"))
    bits.reject(fmt::format("is {}, which is not supported for {}", bits.as<int>(), name));
  return name.find("e5m2") == std::string::npos ? kE4M3 : kE5M2;
}

WeightFormat weights_of_layer(const Setting& layer) {
  const std::string type = layer["data_type"].keyword("int");
  if (type == "int" || type == "int_sym" || type == "int_asym") {
    return {read_integer_element(layer["bits"]), kF16, read_group(layer["group_size"], 128),
            !layer["sym"].value_or(false)};
  }
  const Element element = read_float_element(layer["data_type"], layer["bits"]);
  if (type.starts_with("mx")) return mx_format(element);
  if (type.starts_with("nv")) return kNvfp4;
  if (layer["group_size"].value_or(0) == 0) return {.element = element, .shared_rows = 0};
  return {element, kF32, read_group(layer["group_size"])};
}

std::optional<ActivationRounding> inputs_of_layer(const Setting& layer) {
  if (layer["act_bits"].value_or(16) >= 16) return std::nullopt;
  const Setting type = layer["act_data_type"] | layer["data_type"];
  const Element element = read_float_element(type, layer["act_bits"]);
  if (type.keyword().starts_with("mx"))
    return {{element, type.keyword().ends_with("rceil") ? ScaleRule::kRceil : ScaleRule::kFloor}};
  if (type.keyword().starts_with("nv")) return {{element, ScaleRule::kTwoLevelInverse, kNvBlock}};
  if (layer["act_dynamic"].value_or(true))
    return {{element, ScaleRule::kAbsMax,
             layer["act_group_size"].value_or(0) > 0 ? read_activation_group(layer["act_group_size"]) : 0}};
  return {{element, ScaleRule::kStatic, 0}};
}

class AutoRound : public Dialect {
 public:
  explicit AutoRound(const Setting& config) : config_(config) {
    for (const std::string& list : read_names(config["block_name_to_quantize"] | config["to_quant_block_names"])) {
      for (const std::string& block : split_list(list)) blocks_.push_back(block);
    }
    for (const auto& [key, changes] : config["extra_config"].entries()) {
      const bool is_pattern = key.find_first_of("*+?^$|([\\") != std::string::npos;
      if (is_pattern) patterns_.emplace_back(NameRegex(".*?(?:" + key + ")", config["extra_config"]), changes);
    }
  }

  std::vector<std::string> names() const override { return {"auto-round", "auto_round", "inc"}; }

  bool skips(const std::string& module) const override {
    if (const Setting own = override_of(module)) return own["bits"].value_or(0) >= 16;
    return module == "lm_head" || (!blocks_.empty() && !matches_any_part(blocks_, module));
  }

  Scheme declared_scheme(const Module& module) const override {
    const Setting layer = override_of(module.name).over(config_);
    return {weights_of_layer(layer), inputs_of_layer(layer)};
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    const Scheme scheme = declared_scheme(module);
    if (is_integer(scheme.weights.element)) {
      if (scheme.activations)
        config_["act_bits"].reject("rounds the inputs of integer weights, which is not supported");
      return read_words(tensors, module, scheme, read_layout(config_["packing_format"] | config_["backend"]));
    }
    ModuleReader reader(tensors, module, scheme);
    reader.codes(scheme.weights.element == kE2M1 ? "weight_packed" : "weight");
    reader.scales("weight_scale");
    if (scheme.weights.has_outer_scale()) reader.outer_scale(1 / reader.scalar_scale("weight_global_scale"));
    reader.input_scale("input_scale", "input_global_scale");
    return reader.finish();
  }

 private:
  Setting override_of(const std::string& module) const {
    if (Setting exact = config_["extra_config"][module]) return exact;
    for (const auto& [pattern, changes] : patterns_) {
      if (pattern.matches(module)) return changes;
    }
    return {};
  }

  Setting config_;
  std::vector<std::string> blocks_;
  std::vector<std::pair<NameRegex, Setting>> patterns_;
};

}  // namespace

std::unique_ptr<Dialect> open_auto_round(const Setting& quantization) {
  return std::make_unique<AutoRound>(quantization);
}

}  // namespace nybble
