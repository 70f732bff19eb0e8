#include "ops/rms_norm/rms_norm.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

namespace nybble {

double inverse_rms(std::span<const float> values, float epsilon) {
  const double squares = std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0, std::plus<>(),
                                               std::multiplies<double>());
  return 1 / std::sqrt(squares / static_cast<double>(values.size()) + epsilon);
}

std::string RmsNormOp::describe() const { return fmt::format("over {}{}", size(), adds ? ", added" : ""); }

void RmsNormOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    for (int first = 0; first < call.output.columns; first += size()) {
      const std::span<const float> from(call.inputs[0].row<float>(row) + first, size());
      const float* gates = call.inputs.size() > 1 ? call.inputs[1].row<float>(row) + first : nullptr;
      float* to = call.output.row<float>(row) + first;
      const double inverse = inverse_rms(from, norm.epsilon);
      for (int i = 0; i < size(); ++i) {
        double value = from[i] * inverse * norm.weight[i];
        if (gates != nullptr) value *= gates[i] / (1 + std::exp(-double{gates[i]}));
        to[i] = static_cast<float>(adds ? (to[i] + value) * sum_factor : value);
      }
    }
  });
}

PortableLaunch RmsNormOp::launch(const OpCall& call, int /*sequences*/) const {
  return {{call.rows, call.output.columns / size(), 1}, {size(), adds ? 1 : 0}, {norm.epsilon, sum_factor}};
}

std::vector<OpProblem> rms_norm_examples() {
  const auto op = [](int size, bool adds) {
    RmsNorm norm{std::vector<float>(size), 0.1F};
    for (int i = 0; i < size; ++i) norm.weight[i] = 1 + std::sin(static_cast<float>(i));
    return std::make_shared<RmsNormOp>(std::move(norm), adds, 0.3F);
  };
  return {{op(2301, false), {{2301, true}}, {2301, false}},
          {op(5376, true), {{5376, true}}, {5376, true}},
          {op(260, false), {{780, false}}, {780, false}},
          {op(301, true), {{301, false}}, {301, true}},
          {op(21, false), {{63, false}, {63, false}}, {63, false}}};
}

}  // namespace nybble
