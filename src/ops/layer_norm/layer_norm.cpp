#include "ops/layer_norm/layer_norm.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

namespace nybble {

std::string LayerNormOp::describe() const { return fmt::format("over {}", weights.size()); }

std::vector<float> LayerNormOp::constants() const {
  std::vector<float> both = weights;
  both.insert(both.end(), biases.begin(), biases.end());
  return both;
}

void LayerNormOp::reference(const OpCall& call, const OpHost& host) const {
  const int size = call.output.columns;
  host.pool.run(call.rows, [&](int row, int) {
    const float* from = call.inputs[0].row<float>(row);
    const double mean = std::accumulate(from, from + size, 0.0) / size;
    double squares = 0;
    for (int i = 0; i < size; ++i) squares += (from[i] - mean) * (from[i] - mean);
    const double inverse = 1 / std::sqrt(squares / size + epsilon);
    float* to = call.output.row<float>(row);
    for (int i = 0; i < size; ++i) to[i] = static_cast<float>((from[i] - mean) * inverse * weights[i] + biases[i]);
  });
}

PortableLaunch LayerNormOp::launch(const OpCall& call, int /*sequences*/) const {
  return {.blocks = {call.rows, 1, 1}, .floats = {epsilon}};
}

std::vector<OpProblem> layer_norm_examples() {
  const auto example = [](int size) -> OpProblem {
    std::vector<float> weights(size);
    for (int i = 0; i < size; ++i) weights[i] = 1 + std::sin(static_cast<float>(i));
    std::vector<float> biases(weights.rbegin(), weights.rend());
    return {std::make_shared<LayerNormOp>(std::move(weights), std::move(biases), 0.1F), {{size, true}}, {size}};
  };
  return {example(21), example(601)};
}

}  // namespace nybble
