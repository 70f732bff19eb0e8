#include "ops/soft_cap/soft_cap.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace nybble {

std::string SoftCapOp::describe() const { return fmt::format("at {:g}", cap); }

void SoftCapOp::reference(const OpCall& call, const OpHost& host) const {
  // One row of logits is long enough to be worth all threads.
  constexpr int kRun = 4096;
  const int runs = ceil_div(call.output.columns, kRun);
  host.pool.run(call.rows * runs, [&](int task, int) {
    const float* from = call.inputs[0].row<float>(task / runs);
    float* to = call.output.row<float>(task / runs);
    const int first = task % runs * kRun;
    for (int i = first; i < std::min(first + kRun, call.output.columns); ++i)
      to[i] = static_cast<float>(cap * std::tanh(double{from[i]} / cap));
  });
}

PortableLaunch SoftCapOp::launch(const OpCall& call, int /*sequences*/) const {
  return {.blocks = block_for_each_run(call), .floats = {cap}};
}

std::vector<OpProblem> soft_cap_examples() {
  return {{std::make_shared<SoftCapOp>(30), {{4099, true}}, {4099, true}},
          {std::make_shared<SoftCapOp>(0.5F), {{7, false}}, {7, true}}};
}

}  // namespace nybble
