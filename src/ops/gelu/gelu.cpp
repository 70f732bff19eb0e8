#include "ops/gelu/gelu.h"

#include <cmath>
#include <numbers>

#include "ops/gate/gate.h"

namespace nybble {

void GeluOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    const float* from = call.inputs[0].row<float>(row);
    float* to = call.output.row<float>(row);
    for (int i = 0; i < call.output.columns; ++i) {
      to[i] = form == Form::kTanh ? gated(Gating::gelu(), from[i], 1)
                                  : static_cast<float>(0.5 * from[i] * std::erfc(-from[i] / std::numbers::sqrt2));
    }
  });
}

PortableLaunch GeluOp::launch(const OpCall& call, int /*sequences*/) const {
  constexpr int kValuesAThread = 4;
  return {{call.rows, ceil_div(call.output.columns, kValuesAThread * threads()), 1},
          {form == Form::kTanh ? 1 : 0},
          {Gating::gelu().alpha, Gating::gelu().cubic}};
}

std::vector<OpProblem> gelu_examples() {
  return {{std::make_shared<GeluOp>(GeluOp::Form::kErf), {{1301, false, 8}}, {1301}},
          {std::make_shared<GeluOp>(GeluOp::Form::kTanh), {{77, false, 8}}, {77}}};
}

}  // namespace nybble
