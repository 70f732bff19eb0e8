// GPTQ: 4-bit or 8-bit integers, with overrides by regular expression.

#include <fmt/core.h>

#include "checkpoint/dialects/layer_overrides.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/word_layouts.h"

namespace nybble {
namespace {

class Gptq : public Dialect {
 public:
  explicit Gptq(const Setting& config) : config_(config), overrides_(config) {
    if (config["is_marlin_format"].value_or(false))
      config["is_marlin_format"].reject("names a packing that is not supported; gptq and gptq_v2 are");
    const Setting format = config["checkpoint_format"] | config["format"] |
                           (config["version"].keyword().starts_with("gptq") ? config["version"] : Setting());
    const std::string name = format.keyword("gptq");
    if (name != "gptq" && name != "gptq_v2") {
      format.reject(fmt::format("is '{}', a packing that is not supported; gptq and gptq_v2 are", name));
    }
    layout_ = name == "gptq" ? WordLayout::kGptqV1 : WordLayout::kGptqV2;
  }

  std::vector<std::string> names() const override { return {"gptq", "gptq_marlin", "auto_gptq", "marlin"}; }

  bool skips(const std::string& module) const override {
    return module == "lm_head" ? !config_["lm_head"].value_or(false) : overrides_.skips(module);
  }

  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return overrides_.unmatched(names);
  }

  Scheme declared_scheme(const Module& module) const override {
    const Setting layer = settings_of(module);
    const Setting group = layer["group_size"] | layer["q_group_size"];
    return {{read_integer_element(layer["bits"] | layer["w_bit"] | layer["wbits"]), Element::kF16,
             group ? read_group(group) : 0, layer["zero_point"].value_or(false) || !layer["sym"].value_or(false)}};
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    return read_words(tensors, module, declared_scheme(module), layout_, has_scattered_groups(settings_of(module)));
  }

 private:
  Setting settings_of(const Module& module) const { return overrides_.changes_of(module.name).over(config_); }

  Setting config_;
  LayerOverrides overrides_;
  WordLayout layout_;
};

}  // namespace

std::unique_ptr<Dialect> open_gptq(const Setting& quantization) { return std::make_unique<Gptq>(quantization); }

}  // namespace nybble
