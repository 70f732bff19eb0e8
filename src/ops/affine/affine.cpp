#include "ops/affine/affine.h"

namespace nybble {

std::vector<float> AffineOp::constants() const {
  std::vector<float> both = scales;
  both.insert(both.end(), offsets.begin(), offsets.end());
  return both;
}

void AffineOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    const float* from = call.inputs[0].row<float>(row);
    float* to = call.output.row<float>(row);
    for (size_t i = 0, own = 0; i < call.output.columns; ++i, own = own + 1 == scales.size() ? 0 : own + 1)
      to[i] = std::min(std::max(static_cast<float>(double{from[i]} * scales[own] + offsets[own]), low), high);
  });
}

PortableLaunch AffineOp::launch(const OpCall& call, int /*sequences*/) const {
  return {block_for_each_run(call), {static_cast<int>(scales.size())}, {low, high}};
}

std::vector<OpProblem> affine_examples() {
  return {{std::make_shared<AffineOp>(std::vector{2.0F, -1.0F, 0.5F}, std::vector{0.1F, 0.2F, -3.0F}),
           {{303, true}},
           {303}},
          {std::make_shared<AffineOp>(std::vector{1.0F}, std::vector{0.0F}, -0.5F, 1.0F), {{21}}, {21}}};
}

}  // namespace nybble
