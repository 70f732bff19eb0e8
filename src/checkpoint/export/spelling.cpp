#include "checkpoint/export/spelling.h"

#include <algorithm>
#include <regex>
#include <set>

#include "base/error.h"
#include "base/json_value.h"
#include "checkpoint/dialects/names.h"
#include "formats/bit_strings.h"

namespace nybble {
namespace {

using enum Element;

constexpr const char* kTransformName = "hadamard";

bool is_quark(const Scheme& scheme) {
  const bool mxfp4 = scheme.weights == mx_format(kE2M1);
  return scheme.weights.element == kE2M3 || (mxfp4 && scheme.activations && scheme.activations->element == kE2M3);
}

// Other engines read weight-only integers from words, and int8 that meets rounded inputs from bytes. A table is in
// bytes too, since transformers can tie only a tensor that is named `weight`.
bool is_in_words(const std::string& module, const Scheme& scheme) {
  return scheme.weights.element == kInt4 ||
         (scheme.weights.element == kInt8 && !scheme.activations && !is_embedding_table(module));
}

// Whether no quantized module comes before this one, in the order in which transformers declares them.
bool is_first_in_transformers(const QuantizedModules& modules, const std::string& name) {
  if (name.ends_with(".0.linear_attn.out_proj"))
    return !modules.contains(name.substr(0, name.rfind('.')) + ".in_proj_qkvz");
  return name.ends_with(".0.self_attn.q_proj") || name.ends_with(".0.self_attn.q_a_proj") ||
         name.ends_with(".0.linear_attn.in_proj_qkvz");
}

bool is_rotated(const QuantizedModules::value_type& entry) {
  return entry.second.scheme.transform.rotation.has_value();
}

// All that are rotated have the same size. 0 if none is.
int rotation_size(const QuantizedModules& modules) {
  for (const auto& [name, module] : modules) {
    if (const std::optional<Rotation>& rotation = module.scheme.transform.rotation) return rotation->size();
  }
  return 0;
}

// A shared matrix is saved once, under the first module that uses it. Where calibration has left transformers' first
// one plain, that is the first by name.
bool holds_rotation(const QuantizedModules& modules, const std::string& name) {
  if (is_first_in_transformers(modules, name)) return true;
  return std::ranges::find_if(modules, is_rotated)->first == name &&
         std::ranges::none_of(modules, [&](const auto& entry) {
           return is_rotated(entry) && is_first_in_transformers(modules, entry.first);
         });
}

template <typename T>
ExportedTensor constant(std::string name, const char* dtype, Shape shape, const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  return {Tensor{std::move(name), dtype, std::move(shape)}, {bytes, bytes + sizeof(T) * values.size()}};
}

ExportedTensor bf16_scalar(std::string name, float value) {
  return constant<uint16_t>(std::move(name), "BF16", {1}, {static_cast<uint16_t>(encode(kBF16, value))});
}

// A tensor with a line for each row of the weights. `code(panel, row, i)` is one of its `count` fields.
template <typename Code>
ExportedTensor by_rows(std::string name, const std::string& dtype, int rows, Element field, int count, Code code) {
  const int64_t words = ceil_div(int64_t{count} * bit_width(field), dtype_bits(dtype));
  const size_t line = words * dtype_bits(dtype) / 8;
  const auto fill = [=](const WeightPanel& panel) {
    std::vector<uint8_t> bytes(line * panel.rows);
    for (int row = 0; row < panel.rows; ++row)
      put_fields(&bytes[row * line], field, count, [&](int i) { return code(panel, row, i); });
    return bytes;
  };
  return {Tensor{std::move(name), dtype, {rows, words}}, {}, fill, line * kExportedRows};
}

// A word holds the zero points of eight rows.
ExportedTensor zero_point_words(std::string name, int rows, int groups) {
  const auto fill = [](const WeightPanel& panel) {
    std::vector<uint8_t> bytes(size_t{4} * ceil_div(panel.rows, 8) * panel.groups);
    for (int row = 0; row < panel.rows; ++row) {
      for (int group = 0; group < panel.groups; ++group) {
        bytes[4 * (row / 8 * panel.groups + group) + row % 8 / 2] |= panel.zeros[panel.group_index(row, group)]
                                                                     << (row % 2 * 4);
      }
    }
    return bytes;
  };
  return {Tensor{std::move(name), "I32", {ceil_div(rows, 8), groups}}, {}, fill, size_t{kExportedRows / 2} * groups};
}

template <typename T>
ExportedTensor signs_of(const Rotation& rotation, std::string name, const char* dtype) {
  const int size = rotation.size();
  std::vector<T> signs(size_t{1} * size * size);
  for (size_t i = 0; i < signs.size(); ++i) signs[i] = rotation.at(i / size, i % size) > 0 ? 1 : -1;
  return constant(std::move(name), dtype, {size, size}, signs);
}

Json arguments(Element element, const char* strategy, int group, bool dynamic) {
  return {{"num_bits", bit_width(element)},
          {"type", is_integer(element) ? "int" : "float"},
          {"symmetric", true},
          {"strategy", group == 0 ? strategy : "group"},
          {"group_size", group == 0 ? Json() : Json(group)},
          {"dynamic", dynamic}};
}

Json input_arguments(const ActivationRounding& rounding) {
  const bool is_static = rounding.rule == ScaleRule::kStatic;
  Json inputs = arguments(rounding.element, is_static ? "tensor" : "token", rounding.group, !is_static);
  if (is_power_of_two_rule(rounding.rule)) inputs["scale_dtype"] = "torch.uint8";
  if (rounding.has_two_levels())
    inputs.update({{"strategy", "tensor_group"}, {"dynamic", "local"}, {"scale_dtype", "torch.float8_e4m3fn"}});
  return inputs;
}

Json compressed_tensors_group(const std::string& module, const Scheme& scheme) {
  const WeightFormat& format = scheme.weights;
  Json weights = arguments(format.element, "channel", format.group, false);
  weights["symmetric"] = !format.zero_points;
  std::string name =
      is_in_words(module, scheme) ? "pack-quantized" : (format.element == kInt8 ? "int-quantized" : "float-quantized");
  if (format.is_mx()) {
    weights["scale_dtype"] = "torch.uint8";
    name = format.element == kE2M1 ? "mxfp4-pack-quantized" : "mxfp8-quantized";
  } else if (format.has_outer_scale()) {
    weights.update({{"strategy", "tensor_group"}, {"scale_dtype", "torch.float8_e4m3fn"}});
    name = "nvfp4-pack-quantized";
  }
  const Json inputs = scheme.activations ? input_arguments(*scheme.activations) : Json();
  return {{"format", name}, {"weights", weights}, {"input_activations", inputs}, {"output_activations", nullptr}};
}

// transformers renames the modules of Gemma 3 as it loads them, and then goes by the new names. So lists have both.
std::vector<std::string> with_names_in_memory(const std::vector<std::string>& stored) {
  std::vector<std::string> names = stored;
  for (const std::string& name : stored) {
    if (std::string renamed = name_in_memory(name); renamed != name && renamed != "lm_head")
      names.push_back(std::move(renamed));
  }
  if (std::ranges::any_of(stored, [](const std::string& name) { return name.starts_with("vision_tower."); }))
    names.emplace_back(R"(re:(model\.)?vision_tower\..*)");
  return names;
}

Json compressed_tensors_config(const QuantizedModules& modules, const Additions& additions,
                               const std::vector<std::string>& stored_as_floats) {
  const std::vector<std::string> left_as_floats = with_names_in_memory(stored_as_floats);
  std::map<std::string, std::vector<std::string>> targets;  // by the text of their group
  std::set<std::string> formats;
  int tables = 0;
  for (const auto& [name, module] : modules) {
    const Json group = compressed_tensors_group(name, module.scheme);
    formats.insert(group["format"].get<std::string>());
    std::vector<std::string>& names = targets[group.dump()];
    names.push_back(name);
    if (!is_embedding_table(name)) continue;
    ++tables;
    const std::string& head = additions.tied_head;
    if (!head.empty()) names.push_back(head);
    if (name_in_memory(head) != head) names.push_back(name_in_memory(head));
  }
  Json config = {{"quant_method", "compressed-tensors"},
                 {"quantization_status", "compressed"},
                 {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
                 {"ignore", left_as_floats},
                 {"config_groups", Json::object()}};
  for (const auto& [group, names] : targets) {
    const std::string key = fmt::format("group_{}", config["config_groups"].size());
    Json& added = config["config_groups"][key] = Json::parse(group);
    // A table has a group of its own, and names there win over the class.
    const bool has_all_layers = std::ssize(targets) == 1 + tables && !is_embedding_table(names.front());
    added["targets"] = has_all_layers ? Json{"Linear"} : Json(with_names_in_memory(names));
  }
  if (!additions.kv_scales.empty()) config["kv_cache_scheme"] = arguments(kE4M3, "tensor", 0, false);
  if (const int size = rotation_size(modules); size != 0) {
    std::vector<std::string> plain = stored_as_floats;
    for (const auto& entry : modules) {
      if (!is_rotated(entry)) plain.push_back(entry.first);
    }
    plain = with_names_in_memory(plain);
    const auto place = [&](const char* location, bool inverse) {
      return Json{{"targets", {"Linear"}}, {"ignore", plain}, {"location", location}, {"inverse", inverse}};
    };
    config["transform_config"]["config_groups"][kTransformName] = {
        {"type", "hadamard"},           {"head_dim", size},
        {"randomize", false},           {"requires_grad", false},
        {"precision", "torch.float32"}, {"apply", {place("input", false), place("weight_input", true)}}};
  }
  return config;
}

Json quark_spec(Element element, int group, bool dynamic) {
  const bool mx = group != 0;
  return {{"dtype", element == kInt8
                        ? "int8"
                        : (element == kE2M1 ? "fp4" : fmt::format("fp{}_{}", bit_width(element), to_string(element)))},
          {"is_dynamic", dynamic},
          {"qscheme", mx ? "per_group" : "per_channel"},
          {"ch_axis", mx ? -1 : 1},
          {"group_size", mx ? Json(group) : Json()},
          {"symmetric", mx ? Json() : Json(true)},
          {"round_method", "half_even"},
          {"scale_type", "float"},
          {"scale_format", mx ? Json("e8m0") : Json()},
          {"scale_calculation_mode", mx ? Json("even") : Json()},
          {"mx_element_dtype", nullptr},
          {"observer_cls", mx ? "PerBlockMXObserver" : "PerChannelMinMaxObserver"},
          {"is_scale_quant", false}};
}

Json quark_rotation(const QuantizedModules& modules, int size) {
  Json names;
  std::set<std::string> templates;
  for (const auto& [name, module] : modules) {
    if (!module.scheme.transform.rotation) continue;
    names.push_back(name);
    if (!name.ends_with("down_proj"))
      templates.insert(
          std::regex_replace(name, std::regex(R"(\.[0-9]+\.)"), ".layer_id.", std::regex_constants::format_first_only));
  }
  const Json layer = Json::array({{{"target_modules", templates}}});
  return {{"name", "rotation"},
          {"r1", true},
          {"online_r1_rotation", true},
          {"r2", false},
          {"r3", false},
          {"r4", true},
          {"rotation_size", size},
          {"trainable", false},
          {"scaling_layers", {{"first_layer", layer}, {"middle_layers", layer}, {"last_layer", Json::array()}}},
          {"online_config", {{"shared_parallel", false}, {"online_rotation_layers", names}}}};
}

Json quark_config(const QuantizedModules& modules, const std::vector<std::string>& left_as_floats) {
  const Scheme& scheme = modules.begin()->second.scheme;
  const std::optional<ActivationRounding>& inputs = scheme.activations;
  const int rotation = rotation_size(modules);
  return {{"quant_method", "quark"},
          {"quant_mode", "eager_mode"},
          {"version", "0.13"},
          {"exclude", left_as_floats},
          {"global_quant_config",
           {{"weight", quark_spec(scheme.weights.element, kMxBlock, false)},
            {"input_tensors", inputs ? quark_spec(inputs->element, inputs->group, true) : Json()},
            {"output_tensors", nullptr},
            {"bias", nullptr},
            {"target_device", nullptr}}},
          {"layer_quant_config", Json::object()},
          {"layer_type_quant_config", Json::object()},
          {"kv_cache_quant_config", Json::object()},
          {"softmax_quant_spec", nullptr},
          {"algo_config", rotation != 0 ? Json::array({quark_rotation(modules, rotation)}) : Json()},
          {"export",
           {{"kv_cache_group", Json::array()},
            {"min_kv_scale", 0.0},
            {"pack_method", "reorder"},
            {"weight_format", "real_quantized"},
            {"weight_merge_groups", nullptr}}}};
}

}  // namespace

void require_whole_groups(const std::string& name, const ModuleWeights& module) {
  const auto& [scheme, source] = module;
  for (const int group : {scheme.weights.group, scheme.activations ? scheme.activations->group : 0}) {
    if (group != 0 && source->columns() % group != 0) {
      fail("{} has {} inputs, which other engines cannot read in groups of {}; use fp8 or int8", name,
           source->columns(), group);
    }
  }
}

void require_compressed_tensors(const QuantizedModules& modules, std::string_view flag) {
  if (is_quark(modules.begin()->second.scheme))
    fail("{} needs compressed-tensors, but MXFP6 is written as Quark", flag);
}

std::vector<ExportedTensor> spell_module(const QuantizedModules& modules, const Additions& additions,
                                         const std::string& name) {
  const auto& [scheme, source] = modules.at(name);
  const WeightFormat& format = scheme.weights;
  const int rows = source->rows();
  const int groups = format.groups(source->columns());
  require_whole_groups(name, modules.at(name));

  const bool in_words = is_in_words(name, scheme);
  const bool packed = !is_quark(scheme) && (in_words || bit_width(format.element) < 8);
  const int flip = format.element == kInt8 && !in_words ? 0x80 : 0;
  const char* code_type = in_words ? "I32" : (flip != 0 ? "I8" : (format.element == kE4M3 ? "F8_E4M3" : "U8"));
  const char* scale_type = format.is_mx() ? "U8" : (format.has_outer_scale() ? "F8_E4M3" : "BF16");
  std::vector<ExportedTensor> tensors = {
      by_rows(name + (packed ? ".weight_packed" : ".weight"), code_type, rows, format.element, source->columns(),
              [flip](const WeightPanel& panel, int row, int i) { return panel.codes[panel.index(row, i)] ^ flip; }),
      by_rows(name + ".weight_scale", scale_type, rows, format.scale, groups,
              [](const WeightPanel& panel, int row, int i) {
                return encode(panel.format.scale, panel.scales[panel.group_index(row, i)]);
              })};
  if (const int experts = additions.stacked_experts; experts > 0) {
    tensors[0].header = {name + "_blocks", "U8", {experts, rows / experts, groups, kMxBlock / 2}};
    tensors[1].header = {name + "_scales", "U8", {experts, rows / experts, groups}};
  }
  if (is_embedding_table(name) && !additions.tied_head.empty() && !in_words) {
    ExportedTensor scales = tensors.back();
    scales.header.name = additions.tied_head + ".weight_scale";
    tensors.push_back(std::move(scales));
  }
  if (in_words) tensors.push_back(constant<int64_t>(name + ".weight_shape", "I64", {2}, {rows, source->columns()}));
  if (format.zero_points) tensors.push_back(zero_point_words(name + ".weight_zero_point", rows, groups));
  if (format.has_outer_scale())
    tensors.push_back(constant<float>(name + ".weight_global_scale", "F32", {1}, {1 / source->outer_scale()}));
  if (const auto& inputs = scheme.activations; inputs && inputs->has_stored_scale()) {
    tensors.push_back(inputs->has_two_levels()
                          ? constant<float>(name + ".input_global_scale", "F32", {1}, {inputs->stored_scale})
                          : bf16_scalar(name + ".input_scale", inputs->stored_scale));
  }
  if (const std::optional<Rotation>& rotation = scheme.transform.rotation; rotation && is_quark(scheme)) {
    tensors.push_back(signs_of<int8_t>(*rotation, name + ".input_rotation", "I8"));
  } else if (rotation && holds_rotation(modules, name)) {
    tensors.push_back(signs_of<float>(*rotation, fmt::format("{}.{}_input.weight", name, kTransformName), "F32"));
  }
  return tensors;
}

std::vector<ExportedTensor> spell_kv_scales(const Additions& additions) {
  std::vector<ExportedTensor> tensors;
  for (const auto& [attention, scales] : additions.kv_scales) {
    tensors.push_back(bf16_scalar(attention + ".k_scale", scales.key));
    tensors.push_back(bf16_scalar(attention + ".v_scale", scales.value));
  }
  return tensors;
}

Json spell_config(const QuantizedModules& modules, const Additions& additions,
                  const std::vector<std::string>& left_as_floats) {
  if (additions.stacked_experts > 0) {
    return {{"quant_method", "mxfp4"},
            {"modules_to_not_convert",
             {"model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"}}};
  }
  return is_quark(modules.begin()->second.scheme) ? quark_config(modules, left_as_floats)
                                                  : compressed_tensors_config(modules, additions, left_as_floats);
}

}  // namespace nybble
