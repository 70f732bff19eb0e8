#include "ops/clear/clear.h"

#include <algorithm>

namespace nybble {

void ClearOp::reference(const OpCall& call, const OpHost& /*host*/) const {
  for (int row = 0; row < call.rows; ++row) std::fill_n(call.output.row<float>(row), call.output.columns, 0.0F);
}

PortableLaunch ClearOp::launch(const OpCall& call, int /*sequences*/) const { return {block_for_each_run(call)}; }

std::vector<OpProblem> clear_examples() {
  return {{std::make_shared<ClearOp>(), {}, {301, false}}, {std::make_shared<ClearOp>(), {}, {3, true}}};
}

}  // namespace nybble
