// GPTQ: 4-bit or 8-bit integers, with overrides by regular expression.

#include <fmt/core.h>

#include <algorithm>

#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/dialects/word_layouts.h"

namespace nybble {
namespace {

class Gptq : public Dialect {
 public:
  explicit Gptq(const Setting& config) : config_(config) {
    const Setting format = config["checkpoint_format"] | config["format"];
    const std::string name = config["is_marlin_format"].value_or(false) ? "marlin" : format.keyword("gptq");
    if (name != "gptq" && name != "gptq_v2") {
      format.reject(fmt::format("is '{}', a packing that is not supported; gptq and gptq_v2 are", name));
    }
    layout_ = name == "gptq" ? WordLayout::kGptqV1 : WordLayout::kGptqV2;
    if (config["rotation"]) config["rotation"].reject("asks for a rotation, which is not supported with GPTQ");
    for (const auto& [key, changes] : config["dynamic"].entries()) {
      const bool marked = key.starts_with("-:") || key.starts_with("+:");
      overrides_.push_back({NameRegex(key.substr(marked ? 2 : 0), config["dynamic"]), key.starts_with("-:"), changes});
    }
    for (const Setting& group : config["modules_in_block_to_quantize"].items()) {
      for (const std::string& module : read_names(group)) only_.push_back(module);
    }
  }

  std::vector<std::string> names() const override { return {"gptq", "gptq_marlin", "auto_gptq", "marlin"}; }

  bool skips(const std::string& module) const override {
    if (module == "lm_head") return !config_["lm_head"].value_or(false);
    const Override* own = override_of(module);
    return (own != nullptr && own->skips) || (!only_.empty() && !matches_any_part(only_, module));
  }

  Scheme declared_scheme(const Module& module) const override {
    const Override* own = override_of(module.name);
    const Setting layer = own == nullptr ? config_ : own->changes.over(config_);
    return {{read_integer_element(layer["bits"]), Element::kF16,
             layer["group_size"] ? read_group(layer["group_size"]) : 0, !layer["sym"].value_or(false)}};
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    return read_words(tensors, module, declared_scheme(module), layout_);
  }

 private:
  struct Override {
    NameRegex pattern;
    bool skips;
    Setting changes;
  };

  const Override* override_of(const std::string& module) const {
    const auto found =
        std::ranges::find_if(overrides_, [&](const Override& one) { return one.pattern.matches(module); });
    return found == overrides_.end() ? nullptr : &*found;
  }

  Setting config_;
  WordLayout layout_;
  std::vector<Override> overrides_;
  std::vector<std::string> only_;
};

}  // namespace

std::unique_ptr<Dialect> open_gptq(const Setting& quantization) { return std::make_unique<Gptq>(quantization); }

}  // namespace nybble
