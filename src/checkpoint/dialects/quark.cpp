// AMD Quark: a config for each layer, with a spec of its weights and one of its inputs.

#include <algorithm>
#include <cfloat>
#include <map>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/dialects/quark_rotations.h"
#include "checkpoint/dialects/skip_list.h"

namespace nybble {
namespace {

using enum Element;

[[noreturn]] void refuse(const Setting& setting) {
  setting.reject(fmt::format("is '{}', which is not supported", setting.as<std::string>()));
}

// Old exports have the second of each pair of keys.
Setting is_dynamic(const Setting& spec) { return spec["is_dynamic"] | spec["dynamic"]; }
Setting axis_of(const Setting& spec) { return spec["ch_axis"] | spec["axis"]; }

bool is_unsigned(const Setting& spec) { return spec["dtype"].keyword().starts_with("uint"); }

Element read_element(const Setting& spec) {
  static const std::map<std::string, Element> kElements = {
      {"fp4", kE2M1},  {"fp6_e2m3", kE2M3}, {"fp6_e3m2", kE3M2}, {"fp8_e4m3", kE4M3}, {"fp8_e5m2", kE5M2},
      {"int4", kInt4}, {"uint4", kInt4},    {"int8", kInt8},     {"uint8", kInt8}};
  const auto found = kElements.find(spec["dtype"].keyword());
  if (found == kElements.end()) refuse(spec["dtype"]);
  require_keyword(spec["zero_point_type"], "int32");
  return found->second;
}

bool has_e8m0_scales(const Setting& spec) {
  const std::string format = spec["scale_format"].keyword("float32");
  if (format != "e8m0" && format != "float32") refuse(spec["scale_format"]);
  return format == "e8m0" || spec["scale_type"].keyword() == "float8_e8m0fnu";
}

// Of the specs in several stages, only this one is read: FP4 whose scales are rounded to FP8 under one more scale.
bool is_nvfp4(const Setting& spec) {
  const std::vector<Setting> stages = spec.items();
  if (stages.size() == 1) return false;
  if (stages.size() != 2 || read_element(stages[0]) != kE2M1 || stages[0]["group_size"].value_or(0) != kNvBlock ||
      read_element(stages[1]) != kE4M3 || !stages[1]["is_scale_quant"].value_or(false) ||
      is_dynamic(stages[1]).value_or(false)) {
    spec.reject("has several stages, which is supported for NVFP4 alone");
  }
  return true;
}

void require_axis(const Setting& spec, std::initializer_list<int> axes) {
  const int axis = axis_of(spec).value_or(*axes.begin());
  if (std::ranges::count(axes, axis) == 0)
    axis_of(spec).reject(fmt::format("is {}, an axis that is not supported", axis));
}

WeightFormat read_weights(const Setting& stages) {
  if (is_nvfp4(stages)) return kNvfp4;
  const Setting spec = stages.items().front();
  WeightFormat format{read_element(spec), has_e8m0_scales(spec) ? kE8M0 : kBF16};
  format.zero_points = is_integer(format.element) && (is_unsigned(spec) || !spec["symmetric"].value_or(false));
  const std::string extent = spec["qscheme"].keyword();
  if (extent == "per_tensor") {
    format.shared_rows = 0;
  } else if (extent == "per_channel") {
    require_axis(spec, {0, -2});
  } else if (extent == "per_group") {
    require_axis(spec, {-1, 1});
    format.group = read_group(spec["group_size"]);
  } else if (extent == "per_block") {
    read_block_shape(spec["block_size"], format);
  } else {
    refuse(spec["qscheme"]);
  }
  return format;
}

ScaleRule read_mx_rule(const Setting& mode) {
  const std::string name = mode.keyword("even");
  if (name == "even") return ScaleRule::kEven;
  if (name == "floor") return ScaleRule::kFloor;
  if (name == "ceil") return ScaleRule::kCeil;
  mode.reject(fmt::format("is '{}', not even, floor or ceil", name));
}

ActivationRounding read_inputs(const Setting& stages) {
  if (is_nvfp4(stages)) return {kE2M1, ScaleRule::kTwoLevel, kNvBlock};
  const Setting spec = stages.items().front();
  require_keyword(spec["round_method"], "half_even");
  ActivationRounding rounding{read_element(spec), ScaleRule::kStatic, 0};
  const bool integer = is_integer(rounding.element);
  rounding.by_reciprocal = integer;
  const std::string extent = spec["qscheme"].keyword();
  if (!is_dynamic(spec).value_or(extent != "per_tensor")) {
    require_keyword(spec["qscheme"], "per_tensor");
    return rounding;
  }
  // The observer decides a dynamic scale.
  if (spec["scale_type"].keyword() == "pof2") refuse(spec["scale_type"]);
  const std::string observer = spec["observer_cls"].keyword("minmax");
  const bool plain = observer.find("minmax") != std::string::npos && observer.find("powof2") == std::string::npos;
  if (!plain && observer != "perblockmxobserver" && observer != "perblockmxbufferreuseobserver")
    refuse(spec["observer_cls"]);
  if (extent == "per_group") {
    require_axis(spec, {-1, 2});
    rounding.group = read_activation_group(spec["group_size"]);
  } else if (extent == "per_channel") {
    require_axis(spec, {1, 0, -2});
  } else if (extent != "per_tensor") {
    refuse(spec["qscheme"]);
  }
  if (integer) {
    const bool symmetric = spec["symmetric"].value_or(false);
    if (has_e8m0_scales(spec) || (symmetric && is_unsigned(spec))) refuse(spec["dtype"]);
    rounding.rule = symmetric ? ScaleRule::kAbsMax : ScaleRule::kMinMax;
    rounding.least_scale = FLT_EPSILON;
  } else {
    rounding.rule = has_e8m0_scales(spec) ? read_mx_rule(spec["scale_calculation_mode"]) : ScaleRule::kAbsMax;
  }
  return rounding;
}

void check_kv_spec(const Setting& spec) {
  const bool fits = spec.is_object() && spec["dtype"].keyword() == "fp8_e4m3" &&
                    spec["qscheme"].keyword("per_tensor") == "per_tensor" && !is_dynamic(spec).value_or(false);
  if (spec && !fits) reject_kv_scheme(spec);
}

class Quark : public Dialect {
 public:
  explicit Quark(const Setting& config) : config_(config), overrides_(config["layer_quant_config"].entries()) {
    excluded_.add(config["exclude"], SkipList::Syntax::kGlob);
    const Setting packing = config["export"]["pack_method"] | config["pack_method"];
    reordered_ = packing.keyword() != "order";
    if (reordered_) require_keyword(packing, "reorder");
    for (const Setting& algorithm : config["algo_config"].items()) {
      const std::string name = algorithm["name"].keyword();
      // The others leave nothing to do at run time.
      if (name == "rotation" && !rotations_) {
        rotations_.emplace(algorithm);
      } else if (name != "awq" && name != "gptq" && name != "gptaq" && name != "qronos" && name != "autosmoothquant" &&
                 name != "smooth") {
        refuse(algorithm["name"]);
      }
    }
  }

  std::vector<std::string> names() const override { return {"quark"}; }

  bool skips(const std::string& module) const override {
    if (excluded_.matches(module)) return true;
    const Setting layer = layer_config(module);
    if (layer["input_tensors"] && !layer["weight"])
      layer["weight"].reject("is missing; rounding inputs alone is not supported");
    return !layer["weight"];
  }

  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return excluded_.unmatched(names);
  }

  // It turns gpt-oss's router into a linear layer, and no other family's.
  bool can_quantize_router(const std::string& module) const override { return module.ends_with(".router"); }

  Scheme declared_scheme(const Module& module) const override {
    const Setting layer = layer_config(module.name);
    if (layer["bias"]) layer["bias"].reject("is quantized, which is not supported");
    if (layer["output_tensors"] && !feeds_attention(module.name))
      layer["output_tensors"].reject("rounds outputs, which is not supported");
    Scheme scheme{read_weights(layer["weight"])};
    if (const Setting inputs = layer["input_tensors"]) scheme.activations = read_inputs(inputs);
    return scheme;
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    const Setting layer = layer_config(module.name);
    ModuleReader reader(tensors, module, declared_scheme(module));
    Scheme& scheme = reader.scheme();
    if (is_integer(scheme.weights.element)) {
      read_integers(reader, layer["weight"].items().front());
    } else {
      reader.codes("weight");
      reader.scales("weight_scale");
      if (scheme.weights.has_outer_scale()) reader.outer_scale(reader.scalar_scale("weight_scale_2"));
    }
    if (scheme.activations && scheme.activations->has_stored_scale()) {
      ActivationRounding& rounding = *scheme.activations;
      reader.input_scale("input_scale", "input_scale_2");
      const Setting spec = layer["input_tensors"].items().front();
      if (is_integer(rounding.element) && (reader.has("input_zero_point") || !spec["symmetric"].value_or(false))) {
        const int middle = middle_code(rounding.element);
        const int offset = is_unsigned(spec) ? middle : 0;
        rounding.stored_zero = reader.scalar_zero("input_zero_point", offset - middle, offset + middle - 1) - offset;
      }
    }
    return reader.finish();
  }

  void add_rotation(TensorStore* tensors, const Module& module, Scheme& scheme) override {
    if (rotations_) rotations_->add(tensors, module, scheme.transform);
  }

  bool shares_scales_across_tokens() const override {
    const auto shares = [](const Setting& layer) {
      const Setting spec = layer["input_tensors"];
      return spec.is_object() && is_dynamic(spec).value_or(false) && spec["qscheme"].keyword() == "per_tensor";
    };
    return shares(config_["global_quant_config"]) ||
           std::ranges::any_of(overrides_, shares, &std::pair<std::string, Setting>::second);
  }

  void check_fp8_kv(const std::string& attention) const override {
    for (const char* projection : {".k_proj", ".v_proj"}) {
      check_kv_spec(layer_config(attention + projection)["output_tensors"]);
      for (const auto& [pattern, layer] : config_["kv_cache_quant_config"].entries()) {
        if (matches_glob(pattern, attention + projection)) check_kv_spec(layer["output_tensors"]);
      }
    }
  }

 private:
  // Integers in groups are stored transposed.
  void read_integers(ModuleReader& reader, const Setting& spec) const {
    const WeightFormat& format = reader.scheme().weights;
    const bool grouped = spec["qscheme"].keyword() == "per_group";
    const bool nibbles = format.element == kInt4;
    Packing packing{.major = grouped ? Major::kInputs : Major::kOutputs,
                    .awq_order = nibbles && reordered_,
                    .is_signed = !is_unsigned(spec)};
    nibbles ? reader.code_words("weight", packing) : reader.codes("weight", packing);
    reader.scales("weight_scale", packing.major);
    if (!format.zero_points && !reader.has("weight_zero_point")) return;
    if (format.group == 0) packing.major = Major::kInputs;
    nibbles ? reader.zero_words("weight_zero_point", packing) : reader.zeros("weight_zero_point", packing);
  }

  // An exact name wins over the first glob, that over the class, and that over the default.
  Setting layer_config(const std::string& module) const {
    for (const bool exact : {true, false}) {
      for (const auto& [pattern, layer] : overrides_) {
        if (exact ? pattern == module : matches_glob(pattern, module)) return layer;
      }
    }
    return config_["layer_type_quant_config"]["Linear"] | config_["global_quant_config"];
  }

  // There an output spec describes an 8-bit KV cache and attention, which are the user's choice.
  bool feeds_attention(const std::string& module) const {
    const std::vector<std::string> cached = read_names(config_["export"]["kv_cache_group"] | config_["kv_cache_group"]);
    return matches_any_glob(cached, module) || (config_["softmax_quant_spec"] && module.ends_with("q_proj"));
  }

  Setting config_;
  SkipList excluded_;
  std::vector<std::pair<std::string, Setting>> overrides_;
  bool reordered_;
  std::optional<QuarkRotations> rotations_;
};

}  // namespace

std::unique_ptr<Dialect> open_quark(const Setting& quantization) { return std::make_unique<Quark>(quantization); }

}  // namespace nybble
