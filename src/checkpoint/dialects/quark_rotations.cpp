#include "checkpoint/dialects/quark_rotations.h"

#include <algorithm>
#include <regex>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/dialects/module_reader.h"
#include "checkpoint/dialects/names.h"

namespace nybble {

QuarkRotations::QuarkRotations(const Setting& algorithm)
    : config_(algorithm),
      tuned_(algorithm["trainable"].value_or(false)),
      listed_(read_names(algorithm["online_config"]["online_rotation_layers"])) {
  if (algorithm["r3"].value_or(false)) algorithm["r3"].reject("rotates queries and keys, which is not supported");
  if (listed_.empty() && algorithm["online_r1_rotation"].value_or(false) && !algorithm["scaling_layers"]) {
    algorithm["scaling_layers"].reject("is missing, so nothing says which layers are rotated");
  }
}

bool QuarkRotations::rotates(const std::string& module) const {
  if (!listed_.empty()) return std::ranges::count(listed_, module) > 0;
  if (config_["r4"].value_or(false) && module.ends_with("down_proj")) return true;
  if (!config_["r1"].value_or(true) || !config_["online_r1_rotation"].value_or(false)) return false;
  static const std::regex kLayer(R"(\.([0-9]+)\.)");
  static const std::regex kPlaceholder(R"(\blayer_id\b)");
  std::smatch layer;
  if (!std::regex_search(module, layer, kLayer)) return false;
  for (const Setting& group : config_["scaling_layers"][layer[1] == "0" ? "first_layer" : "middle_layers"].items()) {
    for (const std::string& pattern : read_names(group["target_modules"] | group["next_modules"])) {
      if (matches_glob(std::regex_replace(pattern, kPlaceholder, layer.str(1)), module)) return true;
    }
  }
  return false;
}

void QuarkRotations::add(TensorStore* tensors, const Module& module, InputTransform& transform) {
  if (!rotates(module.name)) return;
  const int size = read_size(config_["rotation_size"], module.inputs);
  if (module.inputs % size != 0)
    config_["rotation_size"].reject(fmt::format("does not divide the {} inputs of {}", module.inputs, module.name));
  transform.rotation = tensors == nullptr ? dummy_rotation(size, !tuned_) : read(*tensors, module, size);
  if (!config_["online_config"]["use_input_prescale"].value_or(false)) return;
  transform.prescale = tensors == nullptr
                           ? std::vector<float>(module.inputs, 1)
                           : read_numbers(tensors->take(module.name + ".input_prescale", kWideFloats, {module.inputs}));
}

const Rotation& QuarkRotations::read(TensorStore& tensors, const Module& module, int size) {
  std::string name = module.name + ".input_rotation";
  if (tensors.find(name) == nullptr) {
    for (const Tensor* shared : tensors.ending_in(fmt::format("shared_input_rotation_{}", size))) name = shared->name;
  }
  if (const auto found = read_.find(name); found != read_.end()) return found->second;
  const Tensor matrix =
      tensors.take(name, tuned_ ? Dtypes{"F64", "F32", "F16", "BF16"} : Dtypes{"I8", "BOOL"}, {size, size});
  return read_.emplace(name, read_rotation(matrix, tuned_ ? 1 : 1 / std::sqrt(size))).first->second;
}

}  // namespace nybble
