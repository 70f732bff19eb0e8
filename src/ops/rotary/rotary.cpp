#include "ops/rotary/rotary.h"

#include <fmt/core.h>

#include <cmath>

namespace nybble {

std::string RotaryOp::describe() const { return fmt::format("{} of each {} channels", 2 * pairs(), head_dim); }

void RotaryOp::reference(const OpCall& call, const OpHost& host) const {
  for (const SequenceSpan& span : host.step->sequences) {
    host.pool.run(span.rows, [&](int offset, int) {
      float* row = call.output.row<float>(span.first_row + offset);
      for (int pair = 0; pair < pairs(); ++pair) {
        const double angle = static_cast<float>(span.first_position + offset - earlier) * rope.frequencies[pair];
        const double cosine = std::cos(angle) * rope.factor;
        const double sine = std::sin(angle) * rope.factor;
        for (int first = first_channel + (interleaved ? 2 * pair : pair); first < call.output.columns;
             first += head_dim) {
          const int second = first + (interleaved ? 1 : pairs());
          const double x = row[first];
          const double y = row[second];
          row[first] = static_cast<float>(x * cosine - y * sine);
          row[second] = static_cast<float>(y * cosine + x * sine);
        }
      }
    });
  }
}

PortableLaunch RotaryOp::launch(const OpCall& call, int /*sequences*/) const {
  return {{call.rows, ceil_div(call.output.columns / head_dim * pairs(), threads()), 1},
          {pairs(), head_dim, interleaved ? 1 : 0, first_channel, earlier},
          {rope.factor}};
}

std::vector<OpProblem> rotary_examples() {
  const Rope rope = {{1, 0.3F, 0.01F, 1e-3F, 1e-5F}, 1.2F};
  const auto last_channels = std::make_shared<RotaryOp>(rope, 16, true);
  last_channels->first_channel = 6;
  last_channels->earlier = 3;
  return {{std::make_shared<RotaryOp>(rope, 13), {}, {13 * 60}}, {last_channels, {}, {32, true}}};
}

}  // namespace nybble
