#include "checkpoint/peft.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/interruption.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/fields.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/stored_weights.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPeftParent = "base_model.model.";
constexpr std::string_view kEndOfA = ".lora_A.weight";
constexpr std::string_view kEndOfB = ".lora_B.weight";

// PEFT names a module as it stands in memory, under whichever class was trained, and a checkpoint as it was published.
// They differ in what wraps the language model.
std::string_view without_wrappers(std::string_view name) {
  constexpr auto kWrappers =
      std::to_array<std::string_view>({"base_model", "model", "language_model", "thinker", "backbone"});
  while (name.find('.') != std::string_view::npos && std::ranges::count(kWrappers, name.substr(0, name.find('.'))) > 0)
    name.remove_prefix(name.find('.') + 1);
  return name;
}

// The other variants of LoRA have tensors of their own, which are refused by their names.
void check_peft_config(const Setting& config) {
  require_keyword(config["peft_type"], "lora");
  for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"})
    refuse_if_set(config[key], "changes what an adapter computes");
  refuse_if_set(config["alora_invocation_tokens"], "applies the adapter to a part of the prompt");
  refuse_if_set(config["layer_replication"], "repeats layers");
  refuse_if_set(config["target_parameters"], "adapts stacked experts");
  const Setting start = config["init_lora_weights"];
  if (start.is_string() && std::ranges::count(std::array<std::string_view, 4>{"gaussian", "eva", "orthogonal", "mica"},
                                              start.keyword()) == 0)
    start.reject(fmt::format(
        "is '{:.40}', which changes the base model's weights; have PEFT convert it to a plain LoRA", start.keyword()));
}

// The first pattern that matches the end of a module's name gives its alpha.
class Scales {
 public:
  explicit Scales(const Setting& config)
      : usual_alpha_(config["lora_alpha"].value_or(8.0)), by_root_(config["use_rslora"].value_or(false)) {
    for (const auto& [pattern, alpha] : config["alpha_pattern"].entries())
      patterns_.emplace_back(NameRegex(fmt::format(R"((.*\.)?({})$)", pattern), alpha), alpha.as<double>());
  }

  float of(const std::string& module, int rank) const {
    const auto own = std::ranges::find_if(patterns_, [&](const auto& entry) { return entry.first.matches(module); });
    return static_cast<float>((own == patterns_.end() ? usual_alpha_ : own->second) /
                              (by_root_ ? std::sqrt(rank) : rank));
  }

 private:
  double usual_alpha_;
  bool by_root_;
  std::vector<std::pair<NameRegex, double>> patterns_;
};

std::vector<float> read_matrix(const Tensor& tensor, const Shape& shape, float factor) {
  if (!tensor.wide_float() || tensor.shape != shape) {
    fail("tensor {} is {} {}, but this model calls for floats {}", tensor.name, tensor.dtype, to_string(tensor.shape),
         to_string(shape));
  }
  std::vector<float> values = read_numbers(tensor);
  for (float& value : values) {
    value *= factor;
    if (!std::isfinite(value)) fail("tensor {} has a value that is not finite", tensor.name);
  }
  return values;
}

Adapter read_modules(const std::vector<Tensor>& tensors, const Scales& scales, const AdapterLimits& limits) {
  std::map<std::string_view, const std::string*> targets;
  for (const auto& [name, shape] : limits.modules) targets[without_wrappers(name)] = &name;
  std::map<std::string, std::array<const Tensor*, 2>> pairs;
  for (const Tensor& tensor : tensors) {
    const bool is_a = tensor.name.ends_with(kEndOfA);
    if (!is_a && !tensor.name.ends_with(kEndOfB))
      fail("tensor {} is no lora_A or lora_B of a linear layer; merge such an adapter into its model", tensor.name);
    pairs[tensor.name.substr(0, tensor.name.size() - kEndOfA.size())][is_a ? 0 : 1] = &tensor;
  }
  Adapter adapter;
  for (const auto& [name, pair] : pairs) {
    Interruption::check();
    const auto [a, b] = pair;
    if (a == nullptr || b == nullptr) fail("missing tensor {}{}", name, a == nullptr ? kEndOfA : kEndOfB);
    const auto target = targets.find(without_wrappers(name));
    if (target == targets.end())
      fail(
          "{} is no layer that takes adapters here: those are the dense ones in the model's blocks, within any "
          "--lora-target-modules",
          name);
    const int64_t stored_rank = a->shape.empty() ? 1 : std::max<int64_t>(a->shape.front(), 1);
    if (stored_rank > limits.rank)
      fail("{} has the rank {}, and --max-lora-rank is {}", name, stored_rank, limits.rank);
    const auto rank = static_cast<int>(stored_rank);
    const auto [outputs, inputs] = limits.modules.at(*target->second);
    const float scale = scales.of(name.starts_with(kPeftParent) ? name.substr(kPeftParent.size()) : name, rank);
    LoraMatrices matrices = {rank, read_matrix(*a, {rank, inputs}, 1), read_matrix(*b, {outputs, rank}, scale)};
    if (!adapter.modules.emplace(*target->second, std::move(matrices)).second) fail("{} is stored twice", name);
  }
  if (adapter.modules.empty()) fail("it has no tensors");
  adapter.seal();
  return adapter;
}

}  // namespace

Adapter read_peft_adapter(const fs::path& folder, const AdapterLimits& limits) {
  try {
    if (limits.rank == 0) fail("the model was started without --enable-lora");
    const Setting config = Setting::load(folder / "adapter_config.json");
    check_peft_config(config);
    const fs::path file = folder / "adapter_model.safetensors";
    if (!fs::exists(file) && fs::exists(folder / "adapter_model.bin"))
      fail("its weights are pickled; nybble reads safetensors, which save_pretrained() writes");
    return read_modules(read_safetensors(file), Scales(config), limits);
  } catch (const Error& error) {
    fail("the adapter {}: {}", folder.string(), error.what());
  }
}

}  // namespace nybble
