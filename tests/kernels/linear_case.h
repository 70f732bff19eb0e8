#pragma once

#include <fmt/core.h>

#include <algorithm>

#include "formats/random_weights.h"
#include "kernels/rig.h"
#include "support/packed_formats.h"

namespace nybble::test {

// A layer of random weights in parts of the given heights. The first part has a bias.
inline LinearLayer random_layer(const Scheme& scheme, const std::vector<int>& heights, int inputs, Epilogue epilogue,
                                bool normed) {
  LinearLayer layer{{scheme, 0, inputs, epilogue}};
  for (int height : heights) {
    if (scheme.weights.has_blocks() && heights.size() > 1) height = round_up(2 * height, kBlockedPartRows);
    layer.parts.push_back({std::make_shared<RandomWeights>(scheme.weights, height, inputs, layer.problem.outputs),
                           layer.parts.empty() ? random_values(height, 1, 0.3F) : std::vector<float>{}});
    layer.problem.outputs += height;
  }
  if (normed) layer.norm = RmsNorm{random_values(inputs, 2), 1e-5F};
  return layer;
}

class Identity : public WeightSource {
 public:
  explicit Identity(int size) : WeightSource(mx_format(Element::kE2M1), size, size) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    panel.reshape(format(), rows.size(), columns.size());
    std::ranges::fill(panel.scales, 1);
    std::ranges::fill(panel.codes, 0);
    for (int i = std::max(rows.begin, columns.begin); i < std::min(rows.end, columns.end); ++i) {
      panel.codes[panel.index(i - rows.begin, i - columns.begin)] = encode(format().element, 1);
    }
  }
};

// A layer whose outputs are what `layer` makes of its inputs before the product.
inline LinearLayer identity_before(LinearLayer layer) {
  layer.parts = {{std::make_shared<Identity>(layer.problem.inputs), {}}};
  layer.problem.scheme.weights = layer.parts.front().weights->format();
  layer.problem.outputs = layer.problem.inputs;
  layer.problem.epilogue = Epilogue::kStore;
  return layer;
}

inline std::string describe(const LinearLayer& layer) {
  return fmt::format("{}, {} x {}, epilogue {}{}", to_string(layer.problem.scheme), layer.problem.outputs,
                     layer.problem.inputs, static_cast<int>(layer.problem.epilogue), layer.norm ? ", normed" : "");
}

// Applies a loaded layer to the rows of `input`. The output is poisoned first, or all ones where it is added to.
// Fails the test if anything is written past its last row or column.
inline std::vector<float> apply(const Rig& rig, Linear& linear, const LinearLayer& layer,
                                const std::vector<float>& input) {
  const LinearProblem& problem = layer.problem;
  const int rows = static_cast<int>(input.size()) / problem.inputs;
  const int columns = problem.output_columns();
  const bool adds = problem.epilogue == Epilogue::kAccumulate;
  const Matrix frame = rig.poisoned(adds ? Element::kF32 : rig->activation_type(), rows + 1, columns + 8);
  const Matrix output = frame.slice({0, columns});
  if (adds) rig->upload(std::vector<float>(static_cast<size_t>(rows) * columns, 1), output);
  linear.apply(rig.matrix(layer.norm ? Element::kF32 : rig->activation_type(), problem.inputs, input), output, rows);
  const std::vector<float> framed = rig.read(frame, rows + 1);
  int stray = 0;
  for (int i = 0; i < std::ssize(framed); ++i) {
    if ((i / frame.columns == rows || i % frame.columns >= columns) && !std::isnan(framed[i])) ++stray;
  }
  EXPECT_EQ(stray, 0) << "values written outside the output";
  return rig.read(output, rows);
}

}  // namespace nybble::test
