#include "ops/gather_rows/gather_rows.h"

#include <algorithm>

namespace nybble {

void GatherRowsOp::reference(const OpCall& call, const OpHost& host) const {
  for (int row = 0; row < call.rows; ++row) {
    std::copy_n(call.inputs[0].row<float>(host.step->output_rows[row]), call.output.columns,
                call.output.row<float>(row));
  }
}

PortableLaunch GatherRowsOp::launch(const OpCall& call, int /*sequences*/) const { return {block_for_each_run(call)}; }

std::vector<OpProblem> gather_rows_examples() {
  return {{std::make_shared<GatherRowsOp>(), {{301, true}}, {301, true}}};
}

}  // namespace nybble
