#include "ops/gated_write/gated_write.h"

#include <cmath>

namespace nybble {

void GatedWriteOp::reference(const OpCall& call, const OpHost& host) const {
  const int size = call.inputs[0].columns;
  host.pool.run(call.rows, [&](int row, int) {
    const float* result = call.inputs[0].row<float>(row);
    for (int stream = 0; stream < kStreams; ++stream) {
      const double weight = 2 / (1 + std::exp(-double{call.inputs[1].row<float>(row)[stream]}));
      float* sums = call.output.row<float>(row) + stream * size;
      for (int i = 0; i < size; ++i) sums[i] = static_cast<float>(sums[i] + weight * result[i]);
    }
  });
}

PortableLaunch GatedWriteOp::launch(const OpCall& call, int /*sequences*/) const {
  return {{call.rows, ceil_div(call.inputs[0].columns, threads()), 1}};
}

std::vector<OpProblem> gated_write_examples() {
  return {{std::make_shared<GatedWriteOp>(), {{301, true}, {kStreams, true}}, {kStreams * 301, true}}};
}

}  // namespace nybble
