// AMD Quark: a config for each layer, which describes its weights and its inputs.

#include <algorithm>

#include "base/error.h"
#include "checkpoint/dialects/dialect.h"
#include "checkpoint/stored_weights.h"

namespace nybble {
namespace {

void require_keyword(const Setting& setting, std::string_view expected) {
  if (const std::string value = setting.keyword(expected); value != expected) {
    setting.reject(fmt::format("is '{}', which is not supported; {} is", value, expected));
  }
}

void require_mxfp4(const Setting& spec, bool dynamic) {
  if (spec.is_array()) spec.reject("has several stages, which is not supported");
  if (!spec["dtype"]) spec["dtype"].reject("is missing");
  require_keyword(spec["dtype"], "fp4");
  require_keyword(spec["qscheme"], "per_group");
  require_keyword(spec["scale_format"], "e8m0");
  require_keyword(spec["round_method"], "half_even");
  if (spec["group_size"].value_or(kMxBlock) != kMxBlock) spec["group_size"].reject("must be 32 for MXFP4");
  if (spec["is_dynamic"].value_or(dynamic) != dynamic)
    spec["is_dynamic"].reject(fmt::format("must be {} for MXFP4", dynamic));
}

ScaleRule read_scale_rule(const Setting& mode) {
  const std::string name = mode.keyword("even");
  if (name == "even") return ScaleRule::kEven;
  if (name == "floor") return ScaleRule::kFloor;
  if (name == "ceil") return ScaleRule::kCeil;
  mode.reject(fmt::format("is '{}', not even, floor or ceil", name));
}

class Quark : public Dialect {
 public:
  explicit Quark(const Setting& config)
      : config_(config), excluded_(read_names(config["exclude"])), overrides_(config["layer_quant_config"].entries()) {
    require_keyword(config["export"]["weight_format"], "real_quantized");
    for (const Setting& algorithm : config["algo_config"].items()) {
      // These leave nothing to do at run time.
      const std::string name = algorithm["name"].keyword();
      if (name != "awq" && name != "gptq" && name != "autosmoothquant" && name != "smooth") {
        algorithm["name"].reject(fmt::format("is '{}', an algorithm that is not supported", name));
      }
    }
  }

  std::vector<std::string> names() const override { return {"quark"}; }

  bool skips(const std::string& module) const override {
    return !layer_config(module)["weight"] ||
           std::ranges::any_of(excluded_, [&](const std::string& entry) { return matches_glob(entry, module); });
  }

  Scheme declared_scheme(const Module& module) const override {
    const Setting layer = layer_config(module.name);
    require_mxfp4(layer["weight"], false);
    if (layer["bias"]) layer["bias"].reject("is quantized, which is not supported");
    if (layer["output_tensors"] && !feeds_kv_cache(module.name)) {
      layer["output_tensors"].reject("rounds outputs, which is not supported");
    }
    Scheme scheme{mx_format(Element::kE2M1)};
    if (const Setting input = layer["input_tensors"]) {
      require_mxfp4(input, true);
      scheme.activations = {Element::kE2M1, read_scale_rule(input["scale_calculation_mode"])};
    }
    return scheme;
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    const Scheme scheme = declared_scheme(module);
    const FieldView codes{tensors.take(module.name + ".weight", {"U8"}, {module.outputs, ceil_div(module.inputs, 2)})};
    const ScaleView scales{tensors.take(module.name + ".weight_scale", {"U8", "F8_E8M0"},
                                        {module.outputs, scheme.weights.groups(module.inputs)})};
    return {scheme, std::make_shared<PackedWeights>(scheme.weights, module.outputs, module.inputs, codes, scales)};
  }

 private:
  // An exact name wins over the first glob, that over the class, and that over the default.
  Setting layer_config(const std::string& module) const {
    for (const bool exact : {true, false}) {
      for (const auto& [pattern, layer] : overrides_) {
        if (exact ? pattern == module : matches_glob(pattern, module)) return layer;
      }
    }
    return config_["layer_type_quant_config"]["Linear"] | config_["global_quant_config"];
  }

  bool feeds_kv_cache(const std::string& module) const {
    return std::ranges::any_of(read_names(config_["export"]["kv_cache_group"]),
                               [&](const std::string& entry) { return matches_glob(entry, module); });
  }

  Setting config_;
  std::vector<std::string> excluded_;
  std::vector<std::pair<std::string, Setting>> overrides_;
};

}  // namespace

std::unique_ptr<Dialect> open_quark(const Setting& quantization) { return std::make_unique<Quark>(quantization); }

}  // namespace nybble
