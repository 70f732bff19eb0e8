#include "ops/router_gate/router_gate.h"

#include <algorithm>
#include <cmath>

namespace nybble {

void RouterGateOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    const float* logits = call.inputs[1].row<float>(row);
    const double gate = 1 / (1 + std::exp(-double{*std::max_element(logits, logits + call.inputs[1].columns)}));
    const float* from = call.inputs[0].row<float>(row);
    float* to = call.output.row<float>(row);
    for (int i = 0; i < call.output.columns; ++i) to[i] = static_cast<float>(from[i] * gate);
  });
}

PortableLaunch RouterGateOp::launch(const OpCall& call, int /*sequences*/) const { return {block_for_each_run(call)}; }

std::vector<OpProblem> router_gate_examples() {
  return {{std::make_shared<RouterGateOp>(), {{301}, {3, true}}, {301}},
          {std::make_shared<RouterGateOp>(), {{9}, {37, true}}, {9}}};
}

}  // namespace nybble
