#include "ops/gated_pool/gated_pool.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace nybble {

std::string GatedPoolOp::describe() const {
  return fmt::format("groups of {}{}", group, overlaps ? ", overlapping" : "");
}

void GatedPoolOp::reference(const OpCall& call, const OpHost& host) const {
  fill_cache(call, host);
  const int size = call.output.columns;
  for (const SequenceSpan& span : host.step->sequences) {
    host.pool.run(span.rows, [&](int offset, int) {
      float* output = call.output.row<float>(span.first_row + offset);
      const int end = span.first_position + offset + 1;
      std::fill_n(output, size, 0.0F);
      for (int channel = 0; channel < size && end % group == 0; ++channel) {
        double highest = -INFINITY;
        double total = 0;
        double sum = 0;
        for (int position = std::max(0, end - (overlaps ? 2 : 1) * group); position < end; ++position) {
          const int column = channel + (overlaps && position >= end - group ? size : 0);
          const float* row = cached(host, span, position);
          const double gate = double{row[width() + column]} + biases[position % group * width() + column];
          const double kept = std::exp(std::min(highest - gate, 0.0));
          highest = std::max(highest, gate);
          total = total * kept + std::exp(gate - highest);
          sum = sum * kept + std::exp(gate - highest) * row[column];
        }
        output[channel] = static_cast<float>(sum / total);
      }
    });
  }
}

PortableLaunch GatedPoolOp::launch(const OpCall& call, int /*sequences*/) const {
  return {block_for_each_run(call), {group, overlaps ? 1 : 0}};
}

std::vector<OpProblem> gated_pool_examples() {
  const auto example = [](int group, int size, bool overlaps) -> OpProblem {
    const int width = overlaps ? 2 * size : size;
    std::vector<float> biases(size_t{1} * group * width);
    for (size_t i = 0; i < biases.size(); ++i) biases[i] = std::sin(static_cast<float>(i));
    return {std::make_shared<GatedPoolOp>(group, std::move(biases), overlaps, 1), {{2 * width, true}}, {size}};
  };
  return {example(4, 301, true), example(64, 9, false)};
}

}  // namespace nybble
