#include "ops/key_gate/key_gate.h"

#include <cmath>
#include <numeric>

namespace nybble {

void KeyGateOp::reference(const OpCall& call, const OpHost& host) const {
  const int size = call.inputs[2].columns;
  host.pool.run(call.rows, [&](int row, int) {
    for (int first = 0; first < call.output.columns; first += size) {
      const float* key = call.inputs[0].row<float>(row) + first;
      const double score = std::transform_reduce(key, key + size, call.inputs[1].row<float>(row) + first, 0.0,
                                                 std::plus<>(), std::multiplies<double>()) /
                           std::sqrt(size);
      const double root = std::copysign(std::sqrt(std::max<double>(std::abs(score), kLeastScore)), score);
      const double gate = 1 / (1 + std::exp(score == 0 ? 0 : -root));
      for (int i = 0; i < size; ++i)
        call.output.row<float>(row)[first + i] = static_cast<float>(gate * call.inputs[2].row<float>(row)[i]);
    }
  });
}

PortableLaunch KeyGateOp::launch(const OpCall& call, int /*sequences*/) const {
  const int size = call.inputs[2].columns;
  return {.blocks = {call.rows, call.output.columns / size, 1},
          .floats = {1 / std::sqrt(static_cast<float>(size)), kLeastScore}};
}

std::vector<OpProblem> key_gate_examples() {
  return {{std::make_shared<KeyGateOp>(), {{3 * 301}, {3 * 301}, {301, true}}, {3 * 301, true}}};
}

}  // namespace nybble
