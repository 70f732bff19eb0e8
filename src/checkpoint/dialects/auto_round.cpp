// auto-round: integers in GPTQ's or AWQ's tensors and floats in those of compressed-tensors, with
// overrides by name or regular expression.

#include <fmt/core.h>

#include "base/strings.h"
#include "checkpoint/dialects/auto_round_rotations.h"
#include "checkpoint/dialects/layer_overrides.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/dialects/word_layouts.h"

namespace nybble {
namespace {

WordLayout read_layout(const Setting& packing) {
  const std::string name = packing.keyword("auto_round:auto_gptq");
  if (name.ends_with("auto_gptq") || name == "auto_round:gptq" || name == "auto") return WordLayout::kGptqV1;
  if (name.ends_with("auto_awq") || name == "auto_round:awq") return WordLayout::kAwqGemm;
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

// MX and NV floats have one size of block each.
void require_block(const Setting& group, int size) {
  if (group.value_or(size) != size)
    group.reject(fmt::format("is {}, but the data type has blocks of {}", group.as<int>(), size));
}

WeightFormat weights_of_layer(const Setting& layer) {
  const std::string type = layer["data_type"].keyword("int");
  if (type == "int" || type == "int_sym" || type == "int_asym") {
    return {read_integer_element(layer["bits"]), kF16, read_group(layer["group_size"], 128),
            !layer["sym"].value_or(false)};
  }
  const Element element = read_float_element(layer["data_type"], layer["bits"]);
  if (type.starts_with("mx") || type.starts_with("nv")) {
    const WeightFormat format = type.starts_with("mx") ? mx_format(element) : kNvfp4;
    require_block(layer["group_size"], format.group);
    return format;
  }
  if (layer["group_size"].value_or(0) == 0) return {.element = element, .shared_rows = 0};
  return {element, kF32, read_group(layer["group_size"])};
}

std::optional<ActivationRounding> inputs_of_layer(const Setting& layer) {
  if (layer["act_bits"].value_or(16) >= 16) return std::nullopt;
  const Setting type = layer["act_data_type"] | layer["data_type"];
  const Element element = read_float_element(type, layer["act_bits"]);
  if (type.keyword().starts_with("mx")) {
    require_block(layer["act_group_size"], kMxBlock);
    return {{element, type.keyword().ends_with("rceil") ? ScaleRule::kRceil : ScaleRule::kFloor}};
  }
  if (type.keyword().starts_with("nv")) {
    require_block(layer["act_group_size"], kNvBlock);
    return {{element, ScaleRule::kTwoLevelInverse, kNvBlock}};
  }
  if (layer["act_dynamic"].value_or(layer["activation_scheme"].keyword() != "static"))
    return {{element, ScaleRule::kAbsMax,
             layer["act_group_size"].value_or(0) > 0 ? read_activation_group(layer["act_group_size"]) : 0}};
  return {{element, ScaleRule::kStatic, 0}};
}

class AutoRound : public Dialect {
 public:
  AutoRound(const Setting& config, const Setting& model)
      : config_(config), dynamic_(config), rotations_(config, model) {
    for (const Setting& group :
         (config["quant_block_list"] | config["block_name_to_quantize"] | config["to_quant_block_names"]).items()) {
      for (const std::string& list : read_names(group)) {
        for (const std::string& block : split_list(list)) blocks_.push_back(block);
      }
    }
    unconverted_.add(config["modules_to_not_convert"], SkipList::Syntax::kSearch);
    skip_entries_ = unconverted_;
    if (config["data_type"].keyword("int").starts_with("int")) layout();
    for (const auto& [key, changes] : config["extra_config"].entries()) {
      const bool is_pattern = key.find_first_of("*+?^$|([\\") != std::string::npos;
      if (is_pattern) patterns_.emplace_back(NameRegex(".*?(?:" + key + ")", config["extra_config"]), changes);
      if (!is_pattern) exact_.emplace(key, changes);
      if (changes["bits"].value_or(0) < 16) continue;
      if (changes["act_bits"].value_or(16) < 16)
        changes["act_bits"].reject("rounds the inputs of a layer of floats, which is not supported");
      is_pattern ? skip_entries_.add(key, patterns_.back().first) : skip_entries_.add(key, SkipList::Syntax::kGlob);
    }
  }

  std::vector<std::string> names() const override { return {"auto-round", "auto_round", "inc"}; }

  bool skips(const std::string& module) const override {
    if (unconverted_.matches(module) || dynamic_.skips(module)) return true;
    if (const Setting own = override_of(module)) return own["bits"].value_or(0) >= 16;
    return module == "lm_head" || (!blocks_.empty() && !matches_any_part(blocks_, module));
  }

  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return dynamic_.unmatched(names, skip_entries_);
  }

  Scheme declared_scheme(const Module& module) const override {
    const Setting layer = override_of(module.name).over(config_);
    const WeightFormat weights = weights_of_layer(layer);
    if (is_integer(weights.element) && layer["act_bits"].value_or(16) < 16)
      layer["act_bits"].reject("rounds the inputs of integer weights, which is not supported");
    return {weights, inputs_of_layer(layer)};
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    const Scheme scheme = declared_scheme(module);
    if (is_integer(scheme.weights.element))
      return read_words(tensors, module, scheme, layout(), has_scattered_groups(config_));
    ModuleReader reader(tensors, module, scheme);
    reader.codes(scheme.weights.element == kE2M1 ? "weight_packed" : "weight");
    reader.scales("weight_scale");
    if (scheme.weights.has_outer_scale()) reader.outer_scale(1 / reader.scalar_scale("weight_global_scale"));
    reader.input_scale("input_scale", "input_global_scale");
    return reader.finish();
  }

  void add_rotation(TensorStore* tensors, const Module& module, Scheme& scheme) override {
    scheme.transform.rotation = rotations_.rotation_of(tensors, module, scheme.weights.has_scales());
  }

  bool is_leftover(const std::string& tensor) const override { return rotations_.is_leftover(tensor); }

  bool shares_scales_across_tokens() const override {
    return config_["act_bits"].value_or(16) == 8 && config_["act_dynamic"].value_or(false) &&
           config_["act_group_size"].value_or(-1) == 0;
  }

  void check_fp8_kv(const std::string& /*attention*/) const override {
    rotations_.check_fp8_kv();
    for (const std::string part : {"static_kv", "static_attention"}) {
      const Setting type = config_[part + "_dtype"];
      if (type && type.keyword() != "fp8" && !type.keyword().ends_with("float8_e4m3fn")) reject_kv_scheme(type);
      const Setting extent = config_[part + "_granularity"];
      if (extent.keyword("tensor") != "tensor") reject_kv_scheme(extent);
    }
  }

 private:
  WordLayout layout() const { return read_layout(config_["packing_format"] | config_["backend"]); }

  Setting override_of(const std::string& module) const {
    if (const auto exact = exact_.find(module); exact != exact_.end()) return exact->second;
    for (const auto& [pattern, changes] : patterns_) {
      if (pattern.matches(module)) return changes;
    }
    return dynamic_.changes_of(module);
  }

  Setting config_;
  LayerOverrides dynamic_;
  AutoRoundRotations rotations_;
  SkipList unconverted_;
  SkipList skip_entries_;  // those, and the entries of extra_config that leave floats
  std::map<std::string, Setting> exact_;
  std::vector<std::string> blocks_;
  std::vector<std::pair<NameRegex, Setting>> patterns_;
};

}  // namespace

std::unique_ptr<Dialect> open_auto_round(const Setting& quantization, const Setting& model) {
  return std::make_unique<AutoRound>(quantization, model);
}

}  // namespace nybble
