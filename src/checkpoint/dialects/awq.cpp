// AutoAWQ: 4-bit integers. GPTQModel writes them too, with its overrides.

#include <fmt/core.h>

#include "checkpoint/dialects/layer_overrides.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/word_layouts.h"

namespace nybble {
namespace {

WeightFormat awq_format(const Setting& layer) {
  const Setting bits = layer["bits"] | layer["w_bit"] | layer["wbits"];
  if (bits.value_or(4) != 4) bits.reject(fmt::format("is {}, but AWQ has 4 bits", bits.as<int>()));
  return {Element::kInt4, Element::kF16, read_group(layer["group_size"] | layer["q_group_size"], 128),
          layer["zero_point"].value_or(true)};
}

class Awq : public Dialect {
 public:
  explicit Awq(const Setting& config) : config_(config), format_(awq_format(config)), overrides_(config) {
    const Setting version = config["version"] | config["checkpoint_format"] | config["format"];
    const std::string packing = version.keyword("gemm");
    if (packing != "gemm" && packing != "gemv") {
      version.reject(fmt::format("is '{}', a packing that is not supported; gemm and gemv are", packing));
    }
    layout_ = packing == "gemm" ? WordLayout::kAwqGemm : WordLayout::kAwqGemv;
    skipped_.add(config["modules_to_not_convert"], SkipList::Syntax::kParts);
  }

  std::vector<std::string> names() const override { return {"awq", "awq_marlin", "auto_awq", "marlin"}; }

  bool skips(const std::string& module) const override {
    if (matches_part("lm_head", module) && !config_["lm_head"].value_or(false)) return true;
    return skipped_.matches(module) || overrides_.skips(module);
  }

  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return overrides_.unmatched(names, skipped_);
  }

  Scheme declared_scheme(const Module& module) const override {
    const Setting changes = overrides_.changes_of(module.name);
    if (!changes) return {format_};
    WeightFormat format = awq_format(changes.over(config_));
    format.zero_points |= !changes["sym"].value_or(true);
    return {format};
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    return read_words(tensors, module, declared_scheme(module), layout_);
  }

 private:
  Setting config_;
  WeightFormat format_;
  LayerOverrides overrides_;
  SkipList skipped_;
  WordLayout layout_;
};

}  // namespace

std::unique_ptr<Dialect> open_awq(const Setting& quantization) { return std::make_unique<Awq>(quantization); }

}  // namespace nybble
