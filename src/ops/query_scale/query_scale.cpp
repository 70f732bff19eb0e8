#include "ops/query_scale/query_scale.h"

#include <fmt/core.h>

#include <cmath>

namespace nybble {

std::string QueryScaleOp::describe() const { return fmt::format("beta {:g}, period {}", scale.beta, scale.period); }

void QueryScaleOp::reference(const OpCall& call, const OpHost& host) const {
  for (const SequenceSpan& span : host.step->sequences) {
    for (int i = 0; i < span.rows; ++i) {
      const int periods = (span.first_position + i + scale.offset) / scale.period;
      const double factor = 1 + scale.beta * std::log1p(static_cast<double>(periods));
      const float* from = call.inputs[0].row<float>(span.first_row + i);
      float* to = call.output.row<float>(span.first_row + i);
      for (int j = 0; j < call.output.columns; ++j) to[j] = static_cast<float>(from[j] * factor);
    }
  }
}

PortableLaunch QueryScaleOp::launch(const OpCall& call, int /*sequences*/) const {
  return {block_for_each_run(call), {scale.period, scale.offset}, {scale.beta}};
}

std::vector<OpProblem> query_scale_examples() {
  return {{std::make_shared<QueryScaleOp>(QueryScale{0.5F, 7, 1}), {{301}}, {301}},
          {std::make_shared<QueryScaleOp>(QueryScale{0.1F, 64, 0}), {{9, true}}, {9, true}}};
}

}  // namespace nybble
