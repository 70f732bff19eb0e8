#include "ops/hyper_read/hyper_read.h"

#include <cmath>

namespace nybble {

void HyperReadOp::reference(const OpCall& call, const OpHost& host) const {
  const int size = call.output.columns;
  host.pool.run(call.rows, [&](int row, int) {
    std::array<double, kStreams> weights{};
    weights.fill(1.0 / kStreams);
    for (int i = 0; i < kStreams && call.inputs.size() > 1; ++i)
      weights[i] = 1 / (1 + std::exp(-(double{scale} * call.inputs[1].row<float>(row)[i] + biases[i]))) + epsilon;
    const float* streams = call.inputs[0].row<float>(row);
    for (int column = 0; column < size; ++column) {
      double sum = 0;
      for (int i = 0; i < kStreams; ++i) sum += weights[i] * streams[i * size + column];
      call.output.row<float>(row)[column] = static_cast<float>(sum);
    }
  });
}

PortableLaunch HyperReadOp::launch(const OpCall& call, int /*sequences*/) const {
  constexpr int kValuesOfThread = 4;
  return {.blocks = {call.rows, ceil_div(call.output.columns, kValuesOfThread * threads()), 1},
          .floats = {scale, epsilon}};
}

std::vector<OpProblem> hyper_read_examples() {
  const auto op = std::make_shared<HyperReadOp>(0.7F, std::vector{0.5F, -1.0F, 2.0F, 0.0F}, 0.01F);
  return {{op, {{kStreams * 1301, true}, {kStreams, true}}, {1301, true}}, {op, {{kStreams * 9, true}}, {9, true}}};
}

}  // namespace nybble
