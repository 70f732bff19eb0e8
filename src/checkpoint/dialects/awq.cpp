// AutoAWQ: 4-bit integers with zero points, stored transposed, eight outputs to a word.

#include <algorithm>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/dialect.h"
#include "checkpoint/stored_weights.h"

namespace nybble {
namespace {

class Awq : public Dialect {
 public:
  explicit Awq(const Setting& config) : skipped_(read_names(config["modules_to_not_convert"])) {
    const Setting bits = config["bits"] | config["w_bit"];
    if (bits.value_or(4) != 4) bits.reject(fmt::format("is {}, but AWQ has 4 bits", bits.as<int>()));
    if (const std::string version = config["version"].keyword("gemm"); version != "gemm") {
      config["version"].reject(fmt::format("is '{}', a packing that is not supported; gemm is", version));
    }
    if (!config["zero_point"].value_or(true))
      config["zero_point"].reject("is false, which AWQ's gemm packing cannot store");
    const Setting group = config["group_size"] | config["q_group_size"];
    group_ = group.value_or(0) == -1 ? 0 : read_size(group, 128);
    if (!config["lm_head"].value_or(false)) skipped_.emplace_back("lm_head");
  }

  std::vector<std::string> names() const override { return {"awq", "awq_marlin", "auto_awq", "marlin"}; }

  bool skips(const std::string& module) const override {
    return std::ranges::any_of(skipped_, [&](const std::string& entry) { return matches_part(entry, module); });
  }

  Scheme declared_scheme(const Module& /*module*/) const override {
    return {{Element::kInt4, Element::kF16, group_, true}};
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    Scheme scheme = declared_scheme(module);
    const int groups = scheme.weights.groups(module.inputs);
    const int words = ceil_div(module.outputs, 8);
    const FieldView codes{tensors.take(module.name + ".qweight", {"I32"}, {module.inputs, words}), Major::kInputs,
                          true};
    const FieldView zeros{tensors.take(module.name + ".qzeros", {"I32"}, {groups, words}), Major::kInputs, true};
    const ScaleView scales{tensors.take(module.name + ".scales", kWideFloats, {groups, module.outputs}),
                           Major::kInputs};
    scheme.weights.scale = scales.tensor.wide_float().value();
    return {scheme,
            std::make_shared<PackedWeights>(scheme.weights, module.outputs, module.inputs, codes, scales, zeros)};
  }

 private:
  std::vector<std::string> skipped_;
  int group_ = 0;
};

}  // namespace

std::unique_ptr<Dialect> open_awq(const Setting& quantization) { return std::make_unique<Awq>(quantization); }

}  // namespace nybble
