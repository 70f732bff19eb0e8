#include "ops/sigmoid_gate/sigmoid_gate.h"

#include <cmath>

namespace nybble {

void SigmoidGateOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    const float* values = call.inputs[0].row<float>(row);
    const float* gates = call.inputs[1].row<float>(row);
    float* output = call.output.row<float>(row);
    for (int i = 0; i < call.output.columns; ++i)
      output[i] = static_cast<float>(values[i] / (1 + std::exp(-double{gates[i]})));
  });
}

PortableLaunch SigmoidGateOp::launch(const OpCall& call, int /*sequences*/) const { return {block_for_each_run(call)}; }

std::vector<OpProblem> sigmoid_gate_examples() { return {{std::make_shared<SigmoidGateOp>(), {{301}, {301}}, {301}}}; }

}  // namespace nybble
