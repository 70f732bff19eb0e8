#include "ops/copy/copy.h"

#include <fmt/core.h>

namespace nybble {

std::string CopyOp::describe() const { return factor == 1 ? "" : fmt::format("times {:g}", factor); }

void CopyOp::reference(const OpCall& call, const OpHost& /*host*/) const {
  for (int row = 0; row < call.rows; ++row) {
    const float* from = call.inputs[0].row<float>(row);
    float* to = call.output.row<float>(row);
    for (int i = 0; i < call.output.columns; ++i) to[i] = factor * from[i];
  }
}

PortableLaunch CopyOp::launch(const OpCall& call, int /*sequences*/) const {
  return {.blocks = block_for_each_run(call), .floats = {factor}};
}

std::vector<OpProblem> copy_examples() {
  return {{std::make_shared<CopyOp>(), {{301, true}}, {301, false}},
          {std::make_shared<CopyOp>(-2.5F), {{7, false}}, {7, true}}};
}

}  // namespace nybble
