#include "checkpoint/dialects/dialect.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/fields.h"

namespace nybble {
namespace {

struct Method {
  std::string_view name;
  void (*check_fields)(const Setting&);
  std::unique_ptr<Dialect> (*open)(const Setting& quantization, const Setting& model);
};

// For the dialects that need nothing of the model's own config.
template <auto kOpen>
std::unique_ptr<Dialect> alone(const Setting& quantization, const Setting& /*model*/) {
  return kOpen(quantization);
}

constexpr auto kMethods =
    std::to_array<Method>({{"auto-round", check_auto_round_fields, open_auto_round},
                           {"awq", check_awq_fields, alone<open_awq>},
                           {"compressed-tensors", check_compressed_tensors_fields, alone<open_compressed_tensors>},
                           {"fbgemm_fp8", check_fbgemm_fields, alone<open_fbgemm>},
                           {"fp8", check_fp8_fields, open_fp8},
                           {"gptq", check_gptq_fields, alone<open_gptq>},
                           {"modelopt", check_modelopt_fields, alone<open_modelopt>},
                           {"mxfp4", check_mxfp4_fields, alone<open_mxfp4>},
                           {"mxfp8", check_fp8_fields, open_fp8},
                           {"quark", check_quark_fields, alone<open_quark>}});

std::string usual_name(std::string name) {
  if (name == "awq_marlin" || name == "auto_awq") return "awq";
  if (name == "gptq_marlin" || name == "auto_gptq") return "gptq";
  if (name == "fbgemm_fp8") return name;
  if (name.starts_with("modelopt_")) return "modelopt";
  std::ranges::replace(name, '_', '-');
  return name == "intel/auto-round" ? "auto-round" : name;
}

// Older exports keep their settings in a file of their own, which need not name the method.
Setting read_side_file(const std::filesystem::path& folder, std::string& method) {
  if (const Setting modelopt = Setting::load_if_present(folder / "hf_quant_config.json");
      modelopt["quantization"] || modelopt["quant_algo"]) {
    method = "modelopt";
    return modelopt;
  }
  for (const char* file : {"quantize_config.json", "quant_config.json"}) {
    Setting side = Setting::load_if_present(folder / file);
    if (side.entries().empty()) continue;
    const bool awq = side["w_bit"] || side["q_group_size"] || side["zero_point"];
    method = usual_name((side["quant_method"] | side["method"]).keyword(awq ? "awq" : "gptq"));
    return side;
  }
  return {};
}

}  // namespace

void reject_kv_scheme(const Setting& scheme) {
  scheme.reject("is not E4M3 with one static scale for a layer, as --kv-cache-dtype fp8 is; leave the flag out");
}

void check_kv_cache_scheme(const Setting& scheme) {
  const bool fits = scheme.is_string()
                        ? scheme.keyword() == "fp8" || scheme.keyword() == "static"
                        : scheme["num_bits"].value_or(8) == 8 && scheme["type"].keyword("float") == "float" &&
                              scheme["strategy"].keyword("tensor") == "tensor" && !scheme["dynamic"].is_string() &&
                              !scheme["dynamic"].value_or(false);
  if (!fits) reject_kv_scheme(scheme);
}

std::unique_ptr<Dialect> open_dialect(const std::filesystem::path& folder, const Setting& config) {
  Setting quantization =
      config["quantization_config"] | text_config(config)["quantization_config"] | config["compression_config"];
  std::string name;
  const Setting file = read_side_file(folder, name);
  const Setting side = file["quantization"] | file;
  const std::string method_of_file = name;
  // auto-round puts them here when it has rotated a model without quantizing it.
  for (const char* key : {"rotation_config", "spinquant_config"})
    refuse_if_set(config[key], "asks for a rotation outside a quantization_config");
  if (quantization.entries().empty()) {
    if (!side) return nullptr;
    quantization = side;
  } else {
    // The file may say more than the config, such as how zero points are stored.
    if (side && usual_name(quantization["quant_method"].keyword(name)) == name) quantization = quantization.over(side);
    if (!side || quantization["quant_method"])
      name = usual_name(ascii_lower(quantization["quant_method"].as<std::string>()));
  }
  std::vector<std::string> known;
  for (const Method& method : kMethods) {
    if (method.name == name) {
      method.check_fields(quantization);
      if (name == method_of_file) method.check_fields(file);
      return method.open(quantization, text_config(config));
    }
    known.emplace_back(method.name);
  }
  quantization["quant_method"].reject(
      fmt::format("is '{}', an unknown quantization method; {} are supported", name, join(known)));
}

}  // namespace nybble
