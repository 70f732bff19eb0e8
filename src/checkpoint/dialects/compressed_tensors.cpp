// compressed-tensors: groups of targets, each with arguments for its weights and its inputs.

#include <algorithm>

#include "base/error.h"
#include "checkpoint/dialects/compressed_tensors_transforms.h"
#include "checkpoint/dialects/fields.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/skip_list.h"
#include "checkpoint/dialects/word_layouts.h"

namespace nybble {
namespace {

using enum Element;

Element element_of_args(const Setting& args) {
  const std::string type = args["type"].keyword("int");
  const Setting bits = args["num_bits"];
  if (type == "int") return bits ? read_integer_element(bits) : kInt8;
  if (type != "float") args["type"].reject(fmt::format("is '{}'; int and float are supported", type));
  const int count = bits.value_or(8);
  if (count != 4 && count != 6 && count != 8)
    bits.reject(fmt::format("is {}; floats of 4, 6 and 8 bits are supported", count));
  if (!args["symmetric"].value_or(true)) args["symmetric"].reject("must be true for floats");
  return count == 4 ? kE2M1 : (count == 6 ? kE2M3 : kE4M3);
}

std::string read_strategy(const Setting& args) {
  const int group = args["group_size"].value_or(0);
  return args["strategy"].keyword(group > 0 ? "group" : (group < 0 ? "channel" : "tensor"));
}

// Older files do not name the type of their scales.
bool is_mx(const Setting& args, Element element) {
  const bool narrow = !is_integer(element) && bit_width(element) < 8;
  return args["scale_dtype"].keyword(narrow ? "uint8" : "").ends_with("uint8") && !is_integer(element) &&
         args["group_size"].value_or(0) == kMxBlock;
}

// Any other type would round each scale once more.
void require_wide_scales(const Setting& args) {
  require_one_of(args["scale_dtype"], {"float32", "bfloat16", "float16"});
}

// Older releases could scatter the groups over the inputs, and then stored weight_g_idx.
bool orders_by_activation(const Setting& args) {
  const Setting order = args["actorder"];
  if (!order.is_string()) return order.value_or(false);
  require_one_of(order, {"weight", "static", "group", "dynamic"});
  return order.keyword() == "group" || order.keyword() == "dynamic";
}

WeightFormat weights_of_args(const Setting& args) {
  WeightFormat format{
      .element = element_of_args(args), .scale = kBF16, .zero_points = !args["symmetric"].value_or(true)};
  const std::string strategy = read_strategy(args);
  if (strategy == "tensor") {
    format.shared_rows = 0;
  } else if (strategy == "block") {
    read_block_shape(args["block_structure"], format);
  } else if (strategy == "group" || strategy == "tensor_group") {
    format.group = read_group(args["group_size"]);
    if (is_mx(args, format.element)) format.scale = kE8M0;
    if (strategy == "tensor_group") format.scale = kE4M3;
  } else if (strategy != "channel") {
    args["strategy"].reject(fmt::format("is '{}', which is not supported for weights", strategy));
  }
  if (format.scale == kE4M3) require_one_of(args["scale_dtype"], {"float8_e4m3fn"});
  if (is_wide_float(format.scale) && !format.has_blocks()) require_wide_scales(args);
  return format;
}

ActivationRounding inputs_of_args(const Setting& args) {
  const Element element = element_of_args(args);
  const std::string strategy = read_strategy(args);
  if (strategy == "tensor_group") {
    if (element != kE2M1 || !args["dynamic"].is_string())
      args["strategy"].reject("is supported for NVFP4 alone, with dynamic 'local'");
    require_one_of(args["scale_dtype"], {"float8_e4m3fn"});
    return {element, ScaleRule::kTwoLevelInverse, read_activation_group(args["group_size"])};
  }
  if (!args["dynamic"].value_or(false)) {
    if (strategy != "tensor")
      args["strategy"].reject(fmt::format("is '{}', but static inputs need 'tensor'", strategy));
    return {element, ScaleRule::kStatic, 0};
  }
  if (is_mx(args, element)) return {element, element == kE4M3 ? ScaleRule::kEvenOneBit : ScaleRule::kEven};
  require_wide_scales(args);
  if (strategy != "group" && strategy != "token" && strategy != "tensor") {
    args["strategy"].reject(fmt::format("is '{}', which is not supported for inputs", strategy));
  }
  return {element, args["symmetric"].value_or(true) ? ScaleRule::kAbsMax : ScaleRule::kMinMax,
          strategy == "group" ? read_activation_group(args["group_size"]) : 0};
}

class CompressedTensors : public Dialect {
 public:
  explicit CompressedTensors(const Setting& config)
      : transforms_(config["transform_config"]), kv_scheme_(config["kv_cache_scheme"]) {
    ignored_.add(config["ignore"], SkipList::Syntax::kTargets);
    for (const auto& [name, group] : config["config_groups"].entries())
      groups_.emplace_back(Targets(group["targets"]), group);
  }

  std::vector<std::string> names() const override { return {"compressed-tensors", "compressed_tensors"}; }

  bool skips(const std::string& module) const override {
    const Setting group = ignored_.matches(module) ? Setting() : group_of(module);
    if (group["input_activations"] && !group["weights"])
      group["weights"].reject("is missing; rounding inputs alone is not supported");
    return !group["weights"];
  }

  std::vector<std::string> unmatched_skips(const std::vector<std::string>& names) const override {
    return ignored_.unmatched(names);
  }

  Scheme declared_scheme(const Module& module) const override {
    const Setting group = group_of(module.name);
    if (!group["weights"]) fail("{} is stored quantized, but is a target of none of the config's groups", module.name);
    Scheme scheme{weights_of_args(group["weights"])};
    if (const Setting inputs = group["input_activations"]) scheme.activations = inputs_of_args(inputs);
    return scheme;
  }

  ModuleWeights read(TensorStore& tensors, const Module& module) const override {
    ModuleReader reader(tensors, module, declared_scheme(module));
    Scheme& scheme = reader.scheme();
    const bool integer = is_integer(scheme.weights.element);
    const bool in_words = integer && reader.has("weight_packed");
    const Packing bytes{.is_signed = integer, .whole_bytes = integer};
    if (in_words) {
      reader.code_words("weight_packed", {});
    } else {
      reader.codes(integer || bit_width(scheme.weights.element) == 8 ? "weight" : "weight_packed", bytes);
    }
    if (reader.has("weight_shape")) {
      const std::vector<float> shape = reader.vector("weight_shape", {"I64", "I32"}, 2);
      if (shape[0] != module.outputs || shape[1] != module.inputs) {
        fail("tensor {}.weight_shape is not the config's [{}, {}]", module.name, module.outputs, module.inputs);
      }
    }
    reader.scales("weight_scale");
    if (scheme.weights.has_outer_scale()) reader.outer_scale(1 / reader.scalar_scale("weight_global_scale"));
    if (integer && (scheme.weights.zero_points || reader.has("weight_zero_point"))) {
      const Tensor* zeros = tensors.find(module.name + ".weight_zero_point");
      zeros != nullptr && zeros->dtype == "I32"
          ? reader.zero_words("weight_zero_point", {.major = Major::kInputs, .runs_down = true})
          : reader.zeros("weight_zero_point", bytes);
    }
    if (reader.has("weight_g_idx") ||
        (orders_by_activation(group_of(module.name)["weights"]) && scheme.weights.group != 0))
      reader.group_indices("weight_g_idx");
    if (scheme.activations && scheme.activations->has_stored_scale()) read_input_scale(reader, group_of(module.name));
    return reader.finish();
  }

  void add_rotation(TensorStore* tensors, const Module& module, Scheme& scheme) override {
    scheme.transform.rotation = transforms_.rotation_of(tensors, module);
  }

  bool shares_scales_across_tokens() const override {
    return std::ranges::any_of(groups_, [](const auto& group) {
      const Setting inputs = group.second["input_activations"];
      return read_strategy(inputs) == "tensor" && inputs["dynamic"].value_or(false);
    });
  }

  void check_fp8_kv(const std::string& /*attention*/) const override {
    check_kv_cache_scheme(kv_scheme_);
    // A group whose target is a class of attention describes the cache too.
    for (const auto& [targets, group] : groups_) {
      const std::vector<std::string> names = read_names(group["targets"]);
      if (names.size() == 1 && names[0].ends_with("Attention")) check_kv_cache_scheme(group["input_activations"]);
    }
  }

 private:
  static void read_input_scale(ModuleReader& reader, const Setting& group) {
    ActivationRounding& rounding = *reader.scheme().activations;
    reader.input_scale("input_scale", "input_global_scale");
    if (group["input_activations"]["symmetric"].value_or(true) && !reader.has("input_zero_point")) return;
    const int reach = is_integer(rounding.element) ? middle_code(rounding.element) : 0;
    rounding.stored_zero = reader.scalar_zero("input_zero_point", -reach, std::max(reach - 1, 0));
  }

  // Some targets were written for vLLM's modules, and with dummy weights nothing shows how an MLP's layers are named.
  Setting group_of(const std::string& module) const {
    Setting own = closest_group(module);
    return own ? own : closest_group(other_name(module));
  }

  // The group with the closest target; of two with the same target, the later.
  Setting closest_group(const std::string& module) const {
    Targets::Match best = Targets::kNo;
    Setting chosen;
    for (const auto& [targets, group] : groups_) {
      const Targets::Match match = targets.match(module);
      if (match == Targets::kNo || best < match) continue;
      best = match;
      chosen = group;
    }
    return chosen;
  }

  SkipList ignored_;
  OnlineTransforms transforms_;
  Setting kv_scheme_;
  std::vector<std::pair<Targets, Setting>> groups_;
};

}  // namespace

std::unique_ptr<Dialect> open_compressed_tensors(const Setting& quantization) {
  return std::make_unique<CompressedTensors>(quantization);
}

}  // namespace nybble
