#pragma once

#include <fmt/core.h>

#include <algorithm>

#include "formats/derived_weights.h"
#include "formats/random_weights.h"
#include "kernels/rig.h"
#include "support/packed_formats.h"

namespace nybble::test {

inline std::vector<Scheme> schemes() {
  using enum Element;
  std::vector<Scheme> all = {
      {{kBF16}},
      {{kF16}},
      {{kF32}},
      {mx_format(kE2M1), ActivationRounding{kE2M1, ScaleRule::kEven}},
      {mx_format(kE2M1), ActivationRounding{kE2M1, ScaleRule::kFloor}},
      {mx_format(kE2M1), activation_rounding_named("fp8")},
      {mx_format(kE2M3), activation_rounding_named("mxfp6")},
      {mx_format(kE4M3), activation_rounding_named("mxfp8")},
      {kNvfp4, ActivationRounding{kE2M1, ScaleRule::kTwoLevelInverse, kNvBlock, 90}},
      {{kE4M3, kF32, 128, false, 128}, ActivationRounding{kE4M3, ScaleRule::kAbsMax, 128}},
      {{kE4M3, kF32}, activation_rounding_named("fp8")},
      {{kE4M3, kF32}, ActivationRounding{kE4M3, ScaleRule::kStatic, 0, 0.01F}},
      {{kInt8, kF32}, activation_rounding_named("int8")},
      {{kInt8, kF32}, ActivationRounding{kInt8, ScaleRule::kStatic, 0, 0.03F, -9}},
      {{kBF16}, activation_rounding_named("mxfp6")},
  };
  for (const WeightFormat& format : packed_formats()) all.push_back({format});
  return all;
}

// fp32 sums are good to 1e-5. bf16 has 8 bits, and rounds the inputs, the weights and the result. A gated result has
// the errors of two GEMMs. Rounding that follows a norm may flip a code.
inline double tolerance(const Platform& platform, const LinearLayer& layer) {
  const double gating = layer.problem.epilogue == Epilogue::kGated ? 2.5 : 1;
  if (layer.problem.scheme.activations && layer.norm) return 0.01 * gating;
  return (platform.activation_type() == Element::kBF16 ? 0.006 : 1e-5) * gating;
}

// A layer of random weights in parts of the given heights. The first part has a bias.
inline LinearLayer random_layer(const Scheme& scheme, const std::vector<int>& heights, int inputs, Epilogue epilogue,
                                bool normed, uint64_t seed = 0) {
  LinearLayer layer{{scheme, 0, inputs, epilogue}};
  for (int height : heights) {
    if (scheme.weights.has_blocks() && heights.size() > 1) height = round_up(2 * height, kBlockedPartRows);
    layer.parts.push_back(
        {std::make_shared<RandomWeights>(scheme.weights, height, inputs, (seed << 20) + layer.problem.outputs),
         layer.parts.empty() ? random_values(height, 1 + seed, 0.3F) : std::vector<float>{}});
    layer.problem.outputs += height;
  }
  if (normed) layer.norm = RmsNorm{random_values(inputs, 2), 1e-5F};
  return layer;
}

// A layer whose outputs are what `layer` makes of its inputs before the GEMM.
inline LinearLayer identity_before(LinearLayer layer, bool packed = true) {
  layer.parts = {{std::make_shared<IdentityWeights>(layer.problem.inputs, packed), {}}};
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
