#include <cmath>
#include <numeric>

#include "backends/reference/emulation.h"
#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using enum Element;

std::vector<LinearLayer> odd_layers(const Scheme& scheme) {
  return {random_layer(scheme, {72, 24, 24}, 576, Epilogue::kStore, true),
          random_layer(scheme, {100, 100}, 160, Epilogue::kGated, true),
          random_layer(scheme, {67}, 2880, Epilogue::kAccumulate, false),
          random_layer(scheme, {273}, 100, Epilogue::kStore, false)};
}

// Where a kernel rounds inputs to int8 of its own accord, no tolerance on its outputs is sharp. So each input must be
// within half a step of its value, and the outputs must be those of exactly the rounded inputs.
std::vector<float> expected_after_int8_rounding(const Rig& oracle, const Rig& rig, const std::string& kernel,
                                                LinearLayer layer, const std::vector<float>& input) {
  const LinearLayer identity = identity_before(layer);
  const std::vector<float> rounded = apply(rig, *rig->load_linear(kernel, identity), identity, input);
  std::vector<float> exact = input;
  const int inputs = layer.problem.inputs;
  int too_far = 0;
  for (size_t row = 0; row < exact.size(); row += inputs) {
    if (layer.norm) reference::normalize(*layer.norm, std::span(exact).subspan(row, inputs));
    for (size_t first = row; first < row + inputs; first += 32) {
      const size_t end = std::min(first + 32, row + inputs);
      const float step = std::accumulate(exact.begin() + first, exact.begin() + end, 0.0F, larger_magnitude) / 120;
      for (size_t i = first; i < end; ++i) too_far += std::abs(rounded[i] - exact[i]) <= 0.5001F * step ? 0 : 1;
    }
  }
  EXPECT_EQ(too_far, 0);
  layer.norm.reset();
  return apply(oracle, *oracle->load_linear(kEmulation, layer), layer, rounded);
}

std::vector<float> rows_of(const std::vector<float>& values, int columns, Range rows) {
  return {values.begin() + rows.begin * columns, values.begin() + rows.end * columns};
}

class LinearKernels : public DeviceTest {
 protected:
  // Calls `check` for every kernel that accepts the layer.
  void for_each_kernel(const LinearLayer& layer, const Arithmetic& arithmetic,
                       FunctionRef<void(const Platform&, const std::string&)> check) {
    for (const Platform& platform : platforms_) {
      const std::vector<std::string> kernels = accepting(kernel_table().linear, platform, layer.problem, arithmetic);
      EXPECT_TRUE(!kernels.empty() && kernels.front() != kEmulation) << "no fast kernel for " << describe(layer);
      for (const std::string& kernel : kernels) {
        SCOPED_TRACE(fmt::format("{} {}: {}", kernel, platform.simd, describe(layer)));
        check(platform, kernel);
      }
    }
  }
};

TEST_P(LinearKernels, MatchTheEmulationOnOddShapes) {
  constexpr int kMostRows = 150;
  const Rig oracle(detect_platform("cpu"), {});
  for (const Scheme& scheme : schemes()) {
    for (const LinearLayer& layer : odd_layers(scheme)) {
      const int columns = layer.problem.output_columns();
      const std::vector<float> input = random_values(kMostRows * layer.problem.inputs, 3);
      const std::vector<float> exact = apply(oracle, *oracle->load_linear(kEmulation, layer), layer, input);
      for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
        const Rig rig(platform, {});
        const std::vector<float> expected = kernel == "cpu_int8" && !scheme.activations
                                                ? expected_after_int8_rounding(oracle, rig, kernel, layer, input)
                                                : exact;
        const auto linear = rig->load_linear(kernel, layer);
        for (const int rows : {1, 3, 9, 17, 65, kMostRows}) {
          const auto actual = apply(rig, *linear, layer, rows_of(input, layer.problem.inputs, {0, rows}));
          EXPECT_LT(worst_row_error(actual, rows_of(expected, columns, {0, rows}), columns), tolerance(platform, layer))
              << rows << " rows";
        }
      });
    }
  }
}

TEST_P(LinearKernels, GiveTheSameBitsForAnyBatchAndThreads) {
  constexpr int kRows = 141;
  const Arithmetic arithmetic{.batch_invariant = true};
  for (const Scheme& scheme : schemes()) {
    for (const LinearLayer& layer : odd_layers(scheme)) {
      const std::vector<float> input = random_values(kRows * layer.problem.inputs, 4);
      for_each_kernel(layer, arithmetic, [&](const Platform& platform, const std::string& kernel) {
        const Rig one(platform, arithmetic, 1);
        const Rig three(platform, arithmetic, 3);
        const std::vector<float> together = apply(one, *one->load_linear(kernel, layer), layer, input);
        const auto linear = three->load_linear(kernel, layer);
        for (const Range rows : {Range{0, 1}, Range{140, 141}, Range{5, 7}, Range{9, 22}, Range{50, 91}}) {
          EXPECT_EQ(apply(three, *linear, layer, rows_of(input, layer.problem.inputs, rows)),
                    rows_of(together, layer.problem.output_columns(), rows));
        }
      });
    }
  }
}

TEST_P(LinearKernels, KeepANonFiniteInputInItsOwnRow) {
  for (const Scheme& scheme : schemes()) {
    const LinearLayer layer = random_layer(scheme, {40}, 96, Epilogue::kStore, false);
    std::vector<float> input = random_values(3 * 96, 5);
    input[96 + 50] = std::nanf("");
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, {});
      const std::vector<float> output = apply(rig, *rig->load_linear(kernel, layer), layer, input);
      for (int i = 0; i < 3 * 40; ++i) ASSERT_EQ(std::isfinite(output[i]), i / 40 != 1) << i;
    });
  }
}

TEST_P(LinearKernels, LookUpTheRowsOfATiedHead) {
  for (const Element element : {kBF16, kF16, kF32}) {
    const LinearLayer layer = random_layer({{element}}, {91}, 104, Epilogue::kStore, true);
    Step step{.tokens = {90, 0, 17}, .sequences = {{.rows = 3}}, .pages = {0, 0}};
    WeightPanel table;
    layer.read_rows({0, 91}, table);
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, {});
      const auto linear = rig->load_linear(kernel, layer);
      const Matrix output = rig.poisoned(kF32, 3, 104);
      rig.run(step, [&] { linear->look_up(output); });
      const std::vector<float> rows = rig.read(output, 3);
      for (int i = 0; i < 3 * 104; ++i) {
        const float weight = table.dequantized(step.tokens[i / 104], i % 104);
        ASSERT_NEAR(rows[i], weight, platform.device == Device::kCuda ? std::abs(weight) / 256 : 0);
      }
    });
  }
}

NYBBLE_TEST_ON_DEVICES(LinearKernels);

}  // namespace
}  // namespace nybble::test
