// The methods fp8 and mxfp8, as DeepSeek, Qwen, MiniMax, Mistral and transformers write them. Under either, the
// routed experts may be FP4.

#include <fmt/core.h>

#include "checkpoint/dialects/fields.h"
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

// GLM-5.3-Flash's skip list names modules as if no wrapper stood around the language model.
std::string unwrapped(const std::string& name) {
  constexpr std::string_view kWrapped = "model.language_model.";
  return name.starts_with(kWrapped) ? "model." + name.substr(kWrapped.size()) : name;
}

// The layouts of routed experts whose format is not that of the other layers.
enum class Experts {
  kSame,
  kMxfp4,          // DeepSeek-V4's expert_dtype
  kPackedNvfp4,    // MiniMax's moe_quant_algo, in the tensors of compressed-tensors
  kModelOptNvfp4,  // NVIDIA's moe_quant_algo
};

// The key stands in the model's own config for DeepSeek-V4, and in the quantization config for its successors.
bool has_fp4_experts(const Setting& config, const Setting& model) {
  const Setting type = config["expert_dtype"] | model["expert_dtype"];
  require_one_of(type, {"fp8", "fp4"});
  return type.keyword() == "fp4";
}

// MiniMax-M3.1 was trained with an outer scale for each token before gate and up, and a fixed one of 16 before down.
// It stores 1 for all three, under which small blocks would round to zero. No kernel of ours finds an outer scale for
// each token, so the inputs of gate and up are left unrounded.
void replace_placeholder_scale(const Module& module, std::optional<ActivationRounding>& rounding) {
  constexpr float kDownOuterScale = 16;
  if (rounding->stored_scale != 1) return;
  if (module.name.ends_with(".w2") || module.name.ends_with(".down_proj")) {
    rounding->stored_scale = kDownOuterScale;
  } else {
    rounding.reset();
  }
}

constexpr ActivationRounding kPackedNvfp4Inputs = {Element::kE2M1, ScaleRule::kTwoLevelInverse, kNvBlock};

class Fp8 : public Dialect {
 public:
  Fp8(const Setting& config, const Setting& model)
      : name_(config["quant_method"].keyword()),
        config_(config),
        scheme_(read_scheme(config, name_ == "mxfp8")),
        weight_only_(is_weight_only(config)),
        has_fp4_experts_(has_fp4_experts(config, model)),
        has_packed_experts_(config["moe_quant_format"]) {
    if (config["moe_quant_algo"] && !has_packed_experts_)
      modelopt_ = open_modelopt(Setting::parse(R"({"quant_algo": "NVFP4"})", "moe_quant_algo").over(config));
    for (const char* list : {"modules_to_not_convert", "ignored_layers"})
      skipped_.add(config[list], SkipList::Syntax::kParts);
  }

  std::vector<std::string> names() const override { return {name_}; }
  bool skips(const std::string& module) const override {
    return module == "head" || matches_part("lm_head", module) || skipped_.matches(module) ||
           skipped_.matches(unwrapped(module));
  }
  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    std::vector<std::string> both = names;
    for (const std::string& name : names) {
      if (std::string other = unwrapped(name); other != name) both.push_back(std::move(other));
    }
    return skipped_.unmatched(both);
  }

  Scheme declared_scheme(const Module& module) const override {
    const Experts experts = experts_of(module);
    Scheme scheme = experts == Experts::kModelOptNvfp4 ? modelopt_->declared_scheme(module) : stored_scheme(experts);
    if (experts == Experts::kPackedNvfp4) replace_placeholder_scale(module, scheme.activations);
    if (weight_only_) scheme.activations.reset();
    return scheme;
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    const Experts experts = experts_of(module);
    ModuleWeights weights =
        experts == Experts::kModelOptNvfp4 ? modelopt_->read(tensors, module) : read_own(tensors, module, experts);
    if (weight_only_) weights.scheme.activations.reset();
    return weights;
  }

  std::string rounding_note() const override {
    if (!has_packed_experts_ || weight_only_) return {};
    return "where an expert's input_global_scale is 1, it is taken for a placeholder: down gets 16, and the inputs of "
           "gate and up are left unrounded";
  }

  void check_fp8_kv(const std::string& /*attention*/) const override {
    for (const char* key : {"kv_cache_scheme", "kv_cache_quant_algo"}) check_kv_cache_scheme(config_[key]);
  }

 private:
  // What ModelOpt's list ignores, such as the MTP layer's experts, is as the model's makers stored it.
  Experts experts_of(const Module& module) const {
    if (!is_routed_expert(module.name)) return Experts::kSame;
    if (has_packed_experts_) return Experts::kPackedNvfp4;
    if (modelopt_ && !modelopt_->skips(module.name)) return Experts::kModelOptNvfp4;
    return has_fp4_experts_ ? Experts::kMxfp4 : Experts::kSame;
  }

  // DeepSeek rounds the inputs of its FP4 experts as it does those of its FP8 layers.
  Scheme stored_scheme(Experts experts) const {
    if (experts == Experts::kPackedNvfp4) return {kNvfp4, kPackedNvfp4Inputs};
    return {experts == Experts::kMxfp4 ? mx_format(Element::kE2M1) : scheme_.weights, scheme_.activations};
  }

  ModuleWeights read_own(TensorStore& tensors, const Module& module, Experts experts) const {
    ModuleReader reader(tensors, module, stored_scheme(experts));
    const bool packed = experts == Experts::kPackedNvfp4;
    reader.codes(packed ? "weight_packed" : "weight");
    // Despite its name, weight_scale_inv multiplies too.
    reader.scales(packed ? "weight_scale" : reader.first_of({"weight_scale", "scale", "weight_scale_inv"}));
    reader.input_scale(reader.first_of({"activation_scale", "input_scale"}), "input_global_scale");
    if (packed) {
      reader.outer_scale(1 / reader.scalar_scale("weight_global_scale"));
      replace_placeholder_scale(module, reader.scheme().activations);
    }
    return reader.finish();
  }

  std::string name_;
  Setting config_;
  Scheme scheme_;
  bool weight_only_;
  bool has_fp4_experts_;
  bool has_packed_experts_;
  std::unique_ptr<Dialect> modelopt_;  // reads the routed experts, if ModelOpt quantized those again
  SkipList skipped_;
};

}  // namespace

std::unique_ptr<Dialect> open_fp8(const Setting& quantization, const Setting& model) {
  return std::make_unique<Fp8>(quantization, model);
}

}  // namespace nybble
