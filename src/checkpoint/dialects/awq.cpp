// AutoAWQ: 4-bit integers, the same in every layer.

#include <fmt/core.h>

#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/dialects/word_layouts.h"

namespace nybble {
namespace {

class Awq : public Dialect {
 public:
  explicit Awq(const Setting& config)
      : skipped_(read_names(config["modules_to_not_convert"])),
        format_{Element::kInt4, Element::kF16, read_group(config["group_size"] | config["q_group_size"], 128),
                config["zero_point"].value_or(true)} {
    const Setting bits = config["bits"] | config["w_bit"];
    if (bits.value_or(4) != 4) bits.reject(fmt::format("is {}, but AWQ has 4 bits", bits.as<int>()));
    const Setting version = config["version"] | config["format"];
    const std::string packing = version.keyword("gemm");
    if (packing != "gemm" && packing != "gemv") {
      version.reject(fmt::format("is '{}', a packing that is not supported; gemm and gemv are", packing));
    }
    layout_ = packing == "gemm" ? WordLayout::kAwqGemm : WordLayout::kAwqGemv;
    if (!config["lm_head"].value_or(false)) skipped_.emplace_back("lm_head");
  }

  std::vector<std::string> names() const override { return {"awq", "awq_marlin", "auto_awq", "marlin"}; }
  bool skips(const std::string& module) const override { return matches_any_part(skipped_, module); }
  Scheme declared_scheme(const Module& /*module*/) const override { return {format_}; }
  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    return read_words(tensors, module, {format_}, layout_);
  }

 private:
  std::vector<std::string> skipped_;
  WeightFormat format_;
  WordLayout layout_;
};

}  // namespace

std::unique_ptr<Dialect> open_awq(const Setting& quantization) { return std::make_unique<Awq>(quantization); }

}  // namespace nybble
