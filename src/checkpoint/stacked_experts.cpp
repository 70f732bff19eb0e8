#include "checkpoint/stacked_experts.h"

#include <fmt/core.h>

namespace nybble {

void unstack_experts(TensorStore& tensors, const StackedExperts& stack) {
  const std::string name = stack.parent + "." + stack.each.name;
  const int64_t outputs = stack.each.outputs;
  const int64_t inputs = stack.each.inputs;
  const auto split = [&](const char* ending, const Dtypes& dtypes, Shape stored, const char* own_name, const Shape& own,
                         bool transposed) {
    stored.insert(stored.begin(), stack.count);
    const Tensor whole = tensors.take(name + ending, dtypes, stored);
    const size_t bytes = whole.bytes.size() / stack.count;
    for (int expert = 0; expert < stack.count; ++expert) {
      tensors.add_view({fmt::format("{}.{}.{}.{}", stack.parent, expert, stack.each.name, own_name), whole.dtype, own,
                        whole.bytes.subspan(expert * bytes, bytes), whole.file, transposed});
    }
  };
  if (tensors.find(name + "_blocks") != nullptr || tensors.find(name + "_scales") != nullptr) {
    const int64_t blocks = ceil_div(inputs, kMxBlock);
    split("_blocks", {"U8"}, {outputs, blocks, kMxBlock / 2}, "weight", {outputs, blocks * kMxBlock / 2}, false);
    split("_scales", {"U8"}, {outputs, blocks}, "weight_scale", {outputs, blocks}, false);
  } else if (tensors.find(name) != nullptr) {
    split("", kWideFloats, stack.transposed ? Shape{inputs, outputs} : Shape{outputs, inputs}, "weight",
          {outputs, inputs}, stack.transposed);
  } else {
    return;
  }
  if (stack.biased) split("_bias", kWideFloats, {outputs}, "bias", {outputs}, false);
}

}  // namespace nybble
