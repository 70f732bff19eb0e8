#include "checkpoint/stacked_experts.h"

#include <fmt/core.h>

#include <algorithm>

#include "checkpoint/stored_weights.h"

namespace nybble {
namespace {

// The tensor that holds a layer's matrices, unless they are in MXFP4's blocks.
const Tensor* find_matrices(const TensorStore& tensors, const std::string& name) {
  const Tensor* bare = tensors.find(name);
  return bare != nullptr ? bare : tensors.find(name + ".weight");
}

std::string stored_name(const TensorStore& tensors, const StackedExperts& stack, const StackedLayer& layer) {
  const bool has_other = !layer.other_name.empty() && find_matrices(tensors, layer.other_name) != nullptr;
  return has_other ? layer.other_name : stack.parent + "." + layer.each.name;
}

// Qwen3-VL is published transposed and saved plain. A gated MLP's two matrices cannot both be square, so one tells.
bool is_transposed(const TensorStore& tensors, const StackedExperts& stack) {
  for (const StackedLayer& layer : stack.layers) {
    const Tensor* stored = find_matrices(tensors, stored_name(tensors, stack, layer));
    if (stored == nullptr || layer.each.inputs == layer.each.outputs) continue;
    if (stored->shape == Shape{stack.count, layer.each.inputs, layer.each.outputs}) return true;
    if (stored->shape == Shape{stack.count, layer.each.outputs, layer.each.inputs}) return false;
  }
  return stack.transposed;
}

// Returns the name of its matrices' tensor, if that is stored.
std::string unstack_layer(TensorStore& tensors, const StackedExperts& stack, const StackedLayer& layer,
                          bool transposed) {
  const std::string name = stored_name(tensors, stack, layer);
  const int64_t outputs = layer.each.outputs;
  const int64_t inputs = layer.each.inputs;
  // `stored` and `own` are the shapes of one expert's share.
  const auto split = [&](const std::string& tensor, const Dtypes& dtypes, Shape stored, const char* own_name,
                         const Shape& own, bool runs_down = false) {
    stored.insert(stored.begin(), stack.count);
    const Tensor whole = tensors.take(tensor, dtypes, stored);
    const size_t bytes = whole.bytes.size() / stack.count;
    for (int expert = 0; expert < stack.count; ++expert) {
      tensors.add_view({fmt::format("{}.{}.{}.{}", stack.parent, expert, layer.each.name, own_name), whole.dtype, own,
                        whole.bytes.subspan(expert * bytes, bytes), whole.file, runs_down});
    }
  };
  const auto turned = [&](const Shape& shape) { return transposed ? Shape(shape.rbegin(), shape.rend()) : shape; };
  const Tensor* matrices = find_matrices(tensors, name);
  if (tensors.find(name + "_blocks") != nullptr || tensors.find(name + "_scales") != nullptr) {
    const int64_t blocks = ceil_div(inputs, kMxBlock);
    split(name + "_blocks", {"U8"}, {outputs, blocks, kMxBlock / 2}, "weight", {outputs, blocks * kMxBlock / 2});
    split(name + "_scales", {"U8"}, {outputs, blocks}, "weight_scale", {outputs, blocks});
  } else if (matrices != nullptr) {
    const Dtypes dtypes = matrices->dtype == "F8_E4M3" ? Dtypes{matrices->dtype} : kWideFloats;
    split(matrices->name, dtypes, turned({outputs, inputs}), "weight", {outputs, inputs}, transposed);
  } else {
    return "";
  }
  // The dialect checks the types and shapes of FP8's scales.
  for (const auto& [ending, own_name] :
       {std::pair("_scale_inv", "weight_scale_inv"), std::pair("_activation_scale", "activation_scale"),
        std::pair(".weight_scale", "weight_scale")}) {
    const Tensor* scales = tensors.find(name + ending);
    if (scales == nullptr) continue;
    const Shape each(scales->shape.begin() + (scales->shape.empty() ? 0 : 1), scales->shape.end());
    split(scales->name, {scales->dtype}, each, own_name, turned(each));
  }
  if (stack.biased) split(name + "_bias", kWideFloats, {outputs}, "bias", {outputs});
  return matrices != nullptr ? matrices->name : "";
}

}  // namespace

std::vector<std::string> unstack_experts(TensorStore& tensors, const StackedExperts& stack) {
  const bool transposed = is_transposed(tensors, stack);
  std::vector<std::string> names;
  for (const StackedLayer& layer : stack.layers) {
    if (std::string name = unstack_layer(tensors, stack, layer, transposed); !name.empty())
      names.push_back(std::move(name));
  }
  return names;
}

ModuleWeights read_down_columns(const TensorStore& tensors, const Module& module, ModuleWeights weights) {
  const Tensor* scales = tensors.find(module.name + ".weight_scale");
  if (scales == nullptr) scales = tensors.find(module.name + ".weight_scale_inv");
  if (scales == nullptr) return weights;  // the audit names it
  const WeightFormat& format = weights.scheme.weights;
  PackedTensors packed{.codes = {*tensors.find(module.name + ".weight"), {Major::kInputs}},
                       .scales = {*scales, Major::kInputs},
                       .outer_scale = weights.source->outer_scale()};
  packed.codes.tensor.shape = {module.inputs, module.outputs};
  packed.scales.tensor.shape = {format.groups(module.inputs), format.bands(module.outputs)};
  weights.source = std::make_shared<PackedWeights>(format, module.outputs, module.inputs, std::move(packed));
  return weights;
}

}  // namespace nybble
