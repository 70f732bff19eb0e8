// NVIDIA ModelOpt: the name of an algorithm, for the model or for each layer.

#include <fmt/core.h>

#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"

namespace nybble {
namespace {

using enum Element;

Scheme read_scheme(const Setting& layer) {
  const Setting algorithm = layer["quant_algo"];
  const std::string name = algorithm.keyword();
  if (name == "fp8") return {{.element = kE4M3, .shared_rows = 0}, {{kE4M3, ScaleRule::kStatic, 0}}};
  if (name == "fp8_per_channel_per_token") return {{kE4M3}, activation_rounding_named("fp8")};
  if (name == "fp8_pb_wo") return {{.element = kE4M3, .group = 128, .shared_rows = 128}};
  if (name == "mxfp8") return {mx_format(kE4M3), {{kE4M3, ScaleRule::kRceil}}};
  if (name != "nvfp4" && name != "nvfp4_awq" && name != "w4a16_nvfp4") {
    algorithm.reject(fmt::format("is '{}', an algorithm that is not supported; the FP8, MXFP8 and NVFP4 ones are",
                                 algorithm.as<std::string>()));
  }
  if (layer["group_size"].value_or(kNvBlock) != kNvBlock) layer["group_size"].reject("must be 16 for NVFP4");
  if (name == "w4a16_nvfp4") return {kNvfp4};
  return {kNvfp4, {{.element = kE2M1, .rule = ScaleRule::kTwoLevel, .group = kNvBlock, .least_scale = 0x1p-9F}}};
}

class ModelOpt : public Dialect {
 public:
  explicit ModelOpt(const Setting& config)
      : config_(config["quantization"] | config),
        excluded_(read_names(config_["exclude_modules"] | config_["ignore"])),
        mixed_(config_["quant_algo"].keyword() == "mixed_precision") {}

  std::vector<std::string> names() const override {
    return {"modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"};
  }

  bool skips(const std::string& module) const override {
    return !layer_config(module)["quant_algo"] || matches_any_part(excluded_, module);
  }

  Scheme declared_scheme(const Module& module) const override { return read_scheme(layer_config(module.name)); }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    ModuleReader reader(tensors, module, declared_scheme(module));
    Scheme& scheme = reader.scheme();
    reader.codes("weight");
    reader.scales("weight_scale");
    if (scheme.weights.has_outer_scale()) reader.outer_scale(reader.scalar_scale("weight_scale_2"));
    reader.input_scale("input_scale", "input_scale");
    if (reader.has("pre_quant_scale"))
      scheme.transform.prescale = reader.vector("pre_quant_scale", kWideFloats, module.inputs);
    return reader.finish();
  }

  void check_fp8_kv(const std::string& /*attention*/) const override {
    check_kv_cache_scheme(config_["kv_cache_quant_algo"] | config_["kv_cache_scheme"]);
  }

 private:
  Setting layer_config(const std::string& module) const {
    return mixed_ ? config_["quantized_layers"][module] : config_;
  }

  Setting config_;
  std::vector<std::string> excluded_;
  bool mixed_;
};

}  // namespace

std::unique_ptr<Dialect> open_modelopt(const Setting& quantization) { return std::make_unique<ModelOpt>(quantization); }

}  // namespace nybble
