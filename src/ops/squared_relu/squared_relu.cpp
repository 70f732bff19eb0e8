#include "ops/squared_relu/squared_relu.h"

namespace nybble {

void SquaredReluOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    const float* from = call.inputs[0].row<float>(row);
    float* to = call.output.row<float>(row);
    for (int i = 0; i < call.output.columns; ++i) to[i] = from[i] < 0 ? 0 : from[i] * from[i];
  });
}

PortableLaunch SquaredReluOp::launch(const OpCall& call, int /*sequences*/) const { return {block_for_each_run(call)}; }

std::vector<OpProblem> squared_relu_examples() {
  return {{std::make_shared<SquaredReluOp>(), {{301}}, {301}}, {std::make_shared<SquaredReluOp>(), {{2320}}, {2320}}};
}

}  // namespace nybble
