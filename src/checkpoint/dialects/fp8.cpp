// The methods fp8 and mxfp8, as DeepSeek, Qwen, MiniMax and transformers write them.

#include <fmt/core.h>

#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/skip_list.h"

namespace nybble {
namespace {

// transformers leaves the inputs alone under `dequantize`. So does Quark, whose exports have `export`, where it names
// no scheme for them.
bool is_weight_only(const Setting& config) {
  return config["dequantize"].value_or(false) || (config["export"] && !config["activation_scheme"]);
}

Scheme read_scheme(const Setting& config, bool mx) {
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
  } else if (config["scale_fmt"].keyword() == "ue8m0" && !mx && activations == "dynamic") {
    config["scale_fmt"].reject("is 'ue8m0', which is supported with weight_block_size alone");
  }
  if (activations == "static") scheme.activations = {Element::kE4M3, ScaleRule::kStatic, 0};
  return scheme;
}

class Fp8 : public Dialect {
 public:
  explicit Fp8(const Setting& config)
      : name_(config["quant_method"].keyword()),
        config_(config),
        scheme_(read_scheme(config, name_ == "mxfp8")),
        weight_only_(is_weight_only(config)) {
    for (const char* list : {"modules_to_not_convert", "ignored_layers"})
      skipped_.add(config[list], SkipList::Syntax::kParts);
  }

  std::vector<std::string> names() const override { return {name_}; }
  bool skips(const std::string& module) const override {
    return matches_part("lm_head", module) || skipped_.matches(module);
  }
  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return skipped_.unmatched(names);
  }
  Scheme declared_scheme(const Module& /*module*/) const override {
    return weight_only_ ? Scheme{scheme_.weights} : scheme_;
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    ModuleReader reader(tensors, module, scheme_);
    reader.codes("weight");
    // Despite its name, the second multiplies too.
    reader.scales(reader.has("weight_scale") ? "weight_scale" : "weight_scale_inv");
    reader.input_scale(reader.has("activation_scale") ? "activation_scale" : "input_scale");
    if (weight_only_) reader.scheme().activations.reset();
    return reader.finish();
  }

  void check_fp8_kv(const std::string& /*attention*/) const override {
    for (const char* key : {"kv_cache_scheme", "kv_cache_quant_algo"}) check_kv_cache_scheme(config_[key]);
  }

 private:
  std::string name_;
  Setting config_;
  Scheme scheme_;
  bool weight_only_;
  SkipList skipped_;
};

}  // namespace

std::unique_ptr<Dialect> open_fp8(const Setting& quantization) { return std::make_unique<Fp8>(quantization); }

}  // namespace nybble
