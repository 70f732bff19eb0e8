#include "checkpoint/export/stacks.h"

#include <fmt/core.h>

#include <utility>

#include "base/error.h"
#include "formats/derived_weights.h"

namespace nybble {
namespace {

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

void split_stacks(std::vector<Tensor>& shard, QuantizedModules& modules) {
  for (Tensor& tensor : std::exchange(shard, {})) {
    // That is gpt-oss, whose gate and up rows alternate, and which other engines take only stacked.
    if (tensor.name.ends_with(".experts.down_proj_bias"))
      fail("tensor {} stacks all experts, which cannot be written quantized; -q at load can take it", tensor.name);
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
