#include "checkpoint/export/choices.h"

#include <algorithm>

#include "base/error.h"
#include "base/json_value.h"
#include "checkpoint/dialects/names.h"

namespace nybble {

std::shared_ptr<const WeightSource> floats_of(Checkpoint& floats, const std::string& module,
                                              const WeightSource& shape) {
  return floats.floats({module, shape.rows(), shape.columns()}).source;
}

void add_head(QuantizedModules& modules, Checkpoint& floats, const Module& head, const std::string& format) {
  if (!head.name.ends_with("lm_head")) fail("--quantize-head takes a head named lm_head, not {}", head.name);
  const Scheme scheme{quantizer_format(format, head.inputs), modules.begin()->second.scheme.activations};
  modules[head.name] = {scheme, std::make_shared<QuantizedWeights>(floats.floats(head).source, scheme.weights)};
}

void add_table(QuantizedModules& modules, Checkpoint& floats, const TensorStore& tensors,
               const std::string& format_name, int vocabulary, int width) {
  require_compressed_tensors(modules, "--quantize-embeddings");
  std::string table;
  for (const std::string& name : tensors.names()) {
    const std::string module = name.substr(0, name.rfind('.'));
    // A drafter's copy lies deeper, and so has a longer name.
    if (is_embedding_table(module) && tensors.find(name)->shape == Shape{vocabulary, width} &&
        (table.empty() || module.size() < table.size()))
      table = module;
  }
  if (table.empty()) fail("--quantize-embeddings takes a table named embed_tokens, and the checkpoint has none");
  WeightFormat format = quantizer_format(format_name, width);
  // Every logit comes from a table that is tied, so its groups are the finest.
  if (format.group != 0) format.group = 32;
  modules[table] = {{format},
                    std::make_shared<QuantizedWeights>(floats.floats({table, vocabulary, width}).source, format)};
}

void leave_as_floats(QuantizedModules& modules, const std::vector<std::string>& patterns,
                     std::vector<std::string> other_layers) {
  for (const auto& [name, module] : modules) other_layers.push_back(name);
  for (const std::string& pattern : patterns) {
    std::optional<NameRegex> regex;
    if (pattern.starts_with("re:")) regex.emplace(pattern.substr(3), Setting(Json(pattern), "--ignore"));
    const auto matches = [&](const std::string& name) {
      return regex ? regex->matches(name) : matches_part(pattern, name);
    };
    if (std::ranges::none_of(other_layers, matches))
      fail("--ignore {} matches no linear layer; they have names such as {}", pattern, other_layers.back());
    std::erase_if(modules, [&](const auto& entry) { return matches(entry.first); });
  }
  if (modules.empty()) fail("--ignore leaves no layer to quantize");
}

void make_activations_static(QuantizedModules& modules) {
  for (auto& [name, module] : modules) {
    const WeightFormat& format = module.scheme.weights;
    if (format.is_mx() || format.element == Element::kInt4)
      fail("--static-activations applies to fp8, int8 and nvfp4, not to {}", to_string(format));
    module.scheme.activations = format.has_outer_scale()
                                    ? ActivationRounding{format.element, ScaleRule::kTwoLevelInverse, format.group}
                                    : ActivationRounding{format.element, ScaleRule::kStatic, 0};
  }
}

void regroup(QuantizedModules& modules, Checkpoint& floats, int group) {
  for (auto& [name, module] : modules) {
    WeightFormat& format = module.scheme.weights;
    if (!is_integer(format.element)) fail("--group-size applies to int4 and int8, not to {}", to_string(format));
    if (module.source->columns() % group != 0)
      fail("--group-size {} does not divide the {} inputs of {}", group, module.source->columns(), name);
    format.group = group;
    std::shared_ptr<const WeightSource> source = floats_of(floats, name, *module.source);
    if (const std::optional<Rotation>& rotation = module.scheme.transform.rotation)
      source = std::make_shared<RotatedWeights>(std::move(source), rotation->size());
    module.source = std::make_shared<QuantizedWeights>(std::move(source), format);
  }
}

}  // namespace nybble
