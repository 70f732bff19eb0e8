#include "ops/merge_rows/merge_rows.h"

#include <fmt/core.h>

namespace nybble {

std::string MergeRowsOp::describe() const { return fmt::format("{} into one", count); }

void MergeRowsOp::reference(const OpCall& call, const OpHost& host) const {
  const Matrix& input = call.inputs[0];
  host.pool.run(call.rows, [&](int row, int) {
    float* to = call.output.row<float>(row);
    if (call.output.columns > input.columns) {
      for (int k = 0; k < count; ++k) to = std::copy_n(input.row<float>(row * count + k), input.columns, to);
      return;
    }
    for (int i = 0; i < input.columns; ++i) {
      double sum = 0;
      for (int k = 0; k < count; ++k) sum += input.row<float>(row * count + k)[i];
      to[i] = static_cast<float>(sum / count);
    }
  });
}

PortableLaunch MergeRowsOp::launch(const OpCall& call, int /*sequences*/) const {
  return {block_for_each_run(call), {count}};
}

std::vector<OpProblem> merge_rows_examples() {
  return {{std::make_shared<MergeRowsOp>(4), {{75}}, {300}},
          {std::make_shared<MergeRowsOp>(9), {{21, true}}, {21, true}}};
}

}  // namespace nybble
