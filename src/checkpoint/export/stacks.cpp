#include "checkpoint/export/stacks.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "formats/derived_weights.h"

namespace nybble {
namespace {

// The rows of one matrix after another.
class JoinedWeights : public WeightSource {
 public:
  explicit JoinedWeights(std::vector<std::shared_ptr<const WeightSource>> parts)
      : WeightSource(parts[0]->format(), parts[0]->rows() * static_cast<int>(parts.size()), parts[0]->columns()),
        parts_(std::move(parts)) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    panel.reshape(format(), rows.size(), columns.size());
    const int height = parts_[0]->rows();
    WeightPanel own;
    for (int row = rows.begin; row < rows.end; row += own.rows) {
      const int first = row % height;
      parts_[row / height]->read({first, std::min(height, first + rows.end - row)}, columns, own);
      panel.copy_rows(own, 0, own.rows, row - rows.begin);
    }
  }

 private:
  std::vector<std::shared_ptr<const WeightSource>> parts_;
};

void join_experts(Tensor& stack, QuantizedModules& modules, int experts) {
  const size_t dot = stack.name.rfind('.');
  std::vector<std::shared_ptr<const WeightSource>> parts;
  for (int index = 0; index < experts; ++index) {
    auto entry = modules.extract(fmt::format("{}.{}{}", stack.name.substr(0, dot), index, stack.name.substr(dot)));
    if (!entry) fail("tensor {} has no layer that runs it, so it cannot be quantized", stack.name);
    parts.push_back(std::move(entry.mapped().source));
  }
  const auto joined = std::make_shared<JoinedWeights>(std::move(parts));
  modules[stack.name] = {{joined->format()}, joined};
  stack.name += ".weight";
}

void split_gate_up(const std::string& expert, QuantizedModules& modules) {
  const auto entry = modules.extract(expert + ".gate_up_proj");
  if (!entry) return;
  const auto& [scheme, both] = entry.mapped();
  const int width = both->rows() / 2;
  const Range columns = {0, both->columns()};
  modules[expert + ".gate_proj"] = {scheme, std::make_shared<SlicedWeights>(both, Range{0, width}, columns)};
  modules[expert + ".up_proj"] = {scheme, std::make_shared<SlicedWeights>(both, Range{width, 2 * width}, columns)};
}

}  // namespace

int count_stacked_experts(const TensorStore& tensors) {
  for (const std::string& name : tensors.names()) {
    const Shape& shape = tensors.find(name)->shape;
    if (name.ends_with(".experts.down_proj_bias") && shape.size() == 2) return static_cast<int>(shape.front());
  }
  return 0;
}

void split_stacks(std::vector<Tensor>& shard, QuantizedModules& modules, const Additions& additions) {
  for (Tensor& tensor : std::exchange(shard, {})) {
    if (additions.stacked_experts > 0 &&
        (tensor.name.ends_with(".experts.gate_up_proj") || tensor.name.ends_with(".experts.down_proj"))) {
      join_experts(tensor, modules, additions.stacked_experts);
      shard.push_back(std::move(tensor));
      continue;
    }
    std::vector<const char*> matrices;
    std::string parent;
    const auto is_stack = [&](std::string_view ending) {
      if (!tensor.name.ends_with(ending)) return false;
      parent = tensor.name.substr(0, tensor.name.size() - ending.size());
      return true;
    };
    // The second names are Granite's.
    if (is_stack(".experts.gate_up_proj") || is_stack(".input_linear.weight")) matrices = {"gate_proj", "up_proj"};
    if (is_stack(".experts.down_proj") || is_stack(".output_linear.weight")) matrices = {"down_proj"};
    // An unused stack, such as a drafter's, has not been checked.
    if (matrices.empty() || tensor.shape.size() != 3 || tensor.bytes.empty() ||
        tensor.shape[1] % matrices.size() != 0) {
      shard.push_back(std::move(tensor));
      continue;
    }
    const Shape shape = {tensor.shape[1] / std::ssize(matrices), tensor.shape[2]};
    const size_t bytes = tensor.bytes.size() / tensor.shape[0] / matrices.size();
    size_t offset = 0;
    for (int64_t index = 0; index < tensor.shape[0]; ++index) {
      const std::string expert = fmt::format("{}.experts.{}", parent, index);
      split_gate_up(expert, modules);
      for (const char* matrix : matrices) {
        shard.push_back({fmt::format("{}.{}.weight", expert, matrix), tensor.dtype, shape,
                         tensor.bytes.subspan(offset, bytes), tensor.file});
        offset += bytes;
      }
    }
  }
}

}  // namespace nybble
