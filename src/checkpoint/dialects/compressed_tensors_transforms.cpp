#include "checkpoint/dialects/compressed_tensors_transforms.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/module_reader.h"

namespace nybble {
namespace {

std::vector<float> read_permutation(const Tensor& tensor) {
  std::vector<float> order = read_numbers(tensor);
  std::vector<float> sorted = order;
  std::ranges::sort(sorted);
  for (size_t i = 0; i < sorted.size(); ++i) {
    if (sorted[i] != static_cast<float>(i)) fail("tensor {} is not a permutation", tensor.name);
  }
  return order;
}

}  // namespace

Targets::Targets(const Setting& list) {
  for (const std::string& entry : read_names(list)) {
    if (entry.starts_with("re:")) {
      patterns_.try_emplace(entry, entry.substr(3), list);
    } else {
      names_.push_back(entry);
    }
  }
}

Targets::Match Targets::match(const std::string& module) const {
  // The library sees the names in memory, which older releases of transformers kept as they are stored.
  const std::string renamed = name_in_memory(module);
  if (std::ranges::count(names_, module) > 0 || std::ranges::count(names_, renamed) > 0) return {0, ""};
  for (const auto& [text, pattern] : patterns_) {
    if (pattern.matches(module) || (renamed != module && pattern.matches(renamed))) return {1, text};
  }
  return std::ranges::count(names_, is_embedding_table(module) ? "Embedding" : "Linear") > 0 ? Match{2, ""} : kNo;
}

OnlineTransforms::OnlineTransforms(const Setting& config) {
  for (const auto& [name, scheme] : config["config_groups"].entries()) {
    for (const Setting& place : scheme["apply"].items()) {
      const std::string location = place["location"].keyword();
      if (location == "weight_input" || location == "weight_output") continue;
      if (location != "input")
        place["location"].reject(fmt::format("is '{}'; only transforms of inputs can run online", location));
      if (const std::string type = scheme["type"].keyword();
          type != "hadamard" && type != "random-hadamard" && type != "random-matrix") {
        scheme["type"].reject(fmt::format("is '{}', an unknown transform", type));
      }
      transforms_.push_back(
          {name, scheme, Targets(place["targets"]), Targets(place["ignore"]), place["inverse"].value_or(false)});
    }
  }
}

std::optional<Rotation> OnlineTransforms::rotation_of(TensorStore* tensors, const Module& module) {
  std::optional<Rotation> rotation;
  for (const Transform& transform : transforms_) {
    if (transform.targets.match(module.name) == Targets::kNo || transform.ignored.match(module.name) != Targets::kNo)
      continue;
    if (rotation)
      transform.scheme.reject(
          fmt::format("is a second transform of the input of {}, which is not supported", module.name));
    const int size = read_size(transform.scheme["head_dim"], module.inputs);
    if (module.inputs % size != 0)
      transform.scheme["head_dim"].reject(
          fmt::format("does not divide the {} inputs of {}", module.inputs, module.name));
    rotation = tensors == nullptr ? dummy_rotation(size, transform.scheme["type"].keyword() == "hadamard")
                                  : read(*tensors, module, transform, size);
  }
  return rotation;
}

Rotation OnlineTransforms::read(TensorStore& tensors, const Module& module, const Transform& transform, int size) {
  const std::string type = transform.scheme["type"].keyword();
  // A random matrix is stored as it is used: already inverted, and with nothing to divide by.
  const bool hadamard = type != "random-matrix";
  const bool permuted = hadamard && transform.scheme["randomize"].value_or(false);
  const std::string stem = fmt::format(".{}_input.", transform.name);
  const std::string name = find_shared(tensors, module, stem + "weight", {size, size});
  if (type == "hadamard" && !permuted && tensors.find(name) == nullptr && std::has_single_bit<unsigned>(size))
    return Rotation::hadamard(size);

  std::vector<float> order;
  if (permuted)
    order = read_permutation(tensors.take(find_shared(tensors, module, stem + "perm", {size}), {"I64"}, {size}));
  const std::pair key(name, hadamard && transform.inverse);
  if (const auto found = read_.find(key); found != read_.end()) return found->second;
  const Tensor matrix = tensors.take(name, {"F32", "F64", "BF16", "F16"}, {size, size});
  return read_.emplace(key, read_rotation(matrix, hadamard ? 1 / std::sqrt(size) : 1, key.second, order)).first->second;
}

}  // namespace nybble
