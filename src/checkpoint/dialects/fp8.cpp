// The methods fp8 and mxfp8, as DeepSeek, Qwen, MiniMax and transformers write them.

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"

namespace nybble {
namespace {

Scheme read_scheme(const Setting& config, bool mx) {
  require_keyword(config["fmt"], "e4m3");
  const std::string activations = config["activation_scheme"].keyword("dynamic");
  if (activations != "dynamic" && activations != "static") {
    config["activation_scheme"].reject(fmt::format("is '{}', not dynamic or static", activations));
  }
  Scheme scheme{{.element = Element::kE4M3, .shared_rows = 0}, activation_rounding_named("fp8")};
  if (mx) scheme = {mx_format(Element::kE4M3), {{Element::kE4M3, ScaleRule::kRceil}}};
  if (const Setting block = config["weight_block_size"]) {
    read_block_shape(block, scheme.weights);
    scheme.activations->group = read_activation_group(block.items().back());
    if (config["scale_fmt"].keyword() == "ue8m0") scheme.activations->rule = ScaleRule::kRceil;
  }
  if (activations == "static") scheme.activations = {Element::kE4M3, ScaleRule::kStatic, 0};
  return scheme;
}

class Fp8 : public Dialect {
 public:
  explicit Fp8(const Setting& config)
      : name_(config["quant_method"].keyword()),
        skipped_(read_names(config["modules_to_not_convert"] | config["ignored_layers"])),
        scheme_(read_scheme(config, name_ == "mxfp8")) {
    skipped_.emplace_back("lm_head");
  }

  std::vector<std::string> names() const override { return {name_}; }
  bool skips(const std::string& module) const override { return matches_any_part(skipped_, module); }
  Scheme declared_scheme(const Module& /*module*/) const override { return scheme_; }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    ModuleReader reader(tensors, module, scheme_);
    reader.codes("weight");
    // Despite its name, the second multiplies too.
    reader.scales(reader.has("weight_scale") ? "weight_scale" : "weight_scale_inv");
    reader.input_scale(reader.has("activation_scale") ? "activation_scale" : "input_scale");
    return reader.finish();
  }

 private:
  std::string name_;
  std::vector<std::string> skipped_;
  Scheme scheme_;
};

}  // namespace

std::unique_ptr<Dialect> open_fp8(const Setting& quantization) { return std::make_unique<Fp8>(quantization); }

}  // namespace nybble
