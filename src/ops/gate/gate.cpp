#include "ops/gate/gate.h"

#include <cmath>

namespace nybble {

float gated(const Gating& gating, double gate, double up) {
  gate = gating.clamp_gate(gate);
  return gate / (1 + std::exp(-gating.sigmoid_input(gate))) * gating.factor_of(up);
}

void GateOp::reference(const OpCall& call, const OpHost& host) const {
  const int width = call.output.columns;
  host.pool.run(call.rows, [&](int row, int) {
    const float* input = call.inputs[0].row<float>(row);
    const float* up = call.inputs.size() > 1 ? call.inputs[1].row<float>(row) : input + width;
    for (int i = 0; i < width; ++i) call.output.row<float>(row)[i] = gated(gating, input[i], up[i]);
  });
}

PortableLaunch GateOp::launch(const OpCall& call, int /*sequences*/) const {
  return {.blocks = block_for_each_run(call), .floats = {gating.alpha, gating.limit, gating.offset, gating.cubic}};
}

std::vector<OpProblem> gate_examples() {
  return {{std::make_shared<GateOp>(Gating{}), {{602}}, {301}},
          {std::make_shared<GateOp>(Gating{1.702F, 1.5F, 1}), {{18}}, {9}},
          {std::make_shared<GateOp>(Gating::gelu()), {{80}}, {40}},
          {std::make_shared<GateOp>(Gating::gelu()), {{41, true}, {41, true}}, {41}}};
}

}  // namespace nybble
