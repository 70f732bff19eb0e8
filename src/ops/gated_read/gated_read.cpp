#include "ops/gated_read/gated_read.h"

#include <cmath>

namespace nybble {

void GatedReadOp::reference(const OpCall& call, const OpHost& host) const {
  const int size = call.output.columns;
  host.pool.run(call.rows, [&](int row, int) {
    const float* streams = call.inputs[0].row<float>(row);
    const float* logits = call.inputs[1].row<float>(row);
    for (int column = 0; column < size; ++column) {
      double sum = 0;
      for (int i = column; i < kStreams * size; i += size) sum += streams[i] / (1 + std::exp(-double{logits[i]}));
      call.output.row<float>(row)[column] = static_cast<float>(sum / kStreams);
    }
  });
}

PortableLaunch GatedReadOp::launch(const OpCall& call, int /*sequences*/) const { return {block_for_each_run(call)}; }

std::vector<OpProblem> gated_read_examples() {
  return {{std::make_shared<GatedReadOp>(), {{kStreams * 48}, {kStreams * 48, true, 9}}, {48}},
          {std::make_shared<GatedReadOp>(), {{kStreams * 301}, {kStreams * 301, true}}, {301}}};
}

}  // namespace nybble
