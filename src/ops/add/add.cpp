#include "ops/add/add.h"

#include <cmath>

namespace nybble {

void AddOp::reference(const OpCall& call, const OpHost& /*host*/) const {
  for (int row = 0; row < call.rows; ++row) {
    const double weight = call.inputs.size() > 1 ? 1 / (1 + std::exp(-double{*call.inputs[1].row<float>(row)})) : 1;
    const float* term = call.inputs[0].row<float>(row);
    float* sum = call.output.row<float>(row);
    for (int i = 0; i < call.output.columns; ++i) sum[i] = static_cast<float>(sum[i] + weight * term[i]);
  }
}

PortableLaunch AddOp::launch(const OpCall& call, int /*sequences*/) const { return {block_for_each_run(call)}; }

std::vector<OpProblem> add_examples() {
  return {{std::make_shared<AddOp>(), {{301, true}}, {301, true}},
          {std::make_shared<AddOp>(), {{45, false}, {1, true}}, {45, true}}};
}

}  // namespace nybble
