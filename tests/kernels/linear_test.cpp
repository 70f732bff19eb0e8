#include <cmath>
#include <numeric>

#include "backends/cpu/kernels.h"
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

// Where a kernel rounds inputs of its own accord, no tolerance on its outputs is sharp. So each input must be
// within half a step of its value, and the outputs must be those of exactly the rounded inputs.
std::vector<float> expected_after_own_rounding(const Rig& oracle, const Rig& rig, const std::string& kernel,
                                               LinearLayer layer, const std::vector<float>& input) {
  const bool has_grid = kernel == "cpu_amx" && cpu::sums_whole_numbers_on_amx(layer.problem.scheme);
  const LinearLayer identity = identity_before(layer, has_grid || kernel != "cpu_amx");
  const std::vector<float> rounded = apply(rig, *rig.load(kernel, identity), identity, input);
  std::vector<float> exact = input;
  const int inputs = layer.problem.inputs;
  int too_far = 0;
  for (size_t row = 0; row < exact.size(); row += inputs) {
    if (layer.norm) reference::normalize(*layer.norm, std::span(exact).subspan(row, inputs));
    for (size_t first = row; first < row + inputs; first += 32) {
      const size_t end = std::min(first + 32, row + inputs);
      const float largest = std::accumulate(exact.begin() + first, exact.begin() + end, 0.0F, larger_magnitude);
      for (size_t i = first; i < end; ++i) {
        const int exponent = std::max(std::ilogb(exact[i]) - 7, has_grid ? std::ilogb(largest) - 12 : -133);
        const float step = kernel == "cpu_int8" ? largest / 120 : std::ldexp(1.0F, exponent);
        too_far += std::abs(rounded[i] - exact[i]) <= 0.5001F * step ? 0 : 1;
      }
    }
  }
  EXPECT_EQ(too_far, 0);
  layer.norm.reset();
  return apply(oracle, *oracle.load(kEmulation, layer), layer, rounded);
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
  constexpr int kMaxRows = 150;
  const Rig oracle(detect_platform("cpu"), {});
  for (const Scheme& scheme : schemes()) {
    for (const LinearLayer& layer : odd_layers(scheme)) {
      const int columns = layer.problem.output_columns();
      const std::vector<float> input = random_values(kMaxRows * layer.problem.inputs, 3);
      const std::vector<float> exact = apply(oracle, *oracle.load(kEmulation, layer), layer, input);
      for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
        const Rig rig(platform, {});
        const std::vector<float> expected =
            (kernel == "cpu_int8" || kernel == "cpu_bf16" || kernel == "cpu_amx") && !scheme.activations
                ? expected_after_own_rounding(oracle, rig, kernel, layer, input)
                : exact;
        const auto linear = rig.load(kernel, layer);
        for (const int rows : {1, 3, 9, 17, 65, kMaxRows}) {
          const auto actual = apply(rig, *linear, layer, rows_of(input, layer.problem.inputs, {0, rows}));
          EXPECT_LT(worst_row_error(actual, rows_of(expected, columns, {0, rows}), columns), tolerance(platform, layer))
              << rows << " rows";
        }
      });
    }
  }
}

// A GPU's warps share out a single token's GEMM in runs that cross from one strip into the next. These layers go
// round the rings, take the prologue in two turns or alone, have groups of several lengths, and need more blocks than
// fit. For a few more tokens, clusters of two and of four blocks split their K.
TEST_P(LinearKernels, MatchTheEmulationForFewTokensOnLargeLayers) {
  constexpr int kMaxRows = 13;
  const Rig oracle(detect_platform("cpu"), {});
  const Arithmetic exact{.may_approximate = false};
  const Scheme odd_groups{{kInt4, kBF16, 192, true}};
  std::vector<LinearLayer> layers = {
      random_layer({{kInt4, kBF16, 0, true}}, {140003}, 192, Epilogue::kStore, true),
      random_layer({{kInt4, kBF16, 128, true}}, {2400, 2400}, 2944, Epilogue::kGated, true),
      random_layer({{kInt4, kBF16, 128, true}}, {3500}, 448, Epilogue::kAccumulate, false),
      random_layer(odd_groups, {50}, 2880, Epilogue::kStore, true),
      random_layer({{kBF16}}, {24}, 16384, Epilogue::kStore, true),
      random_layer({{kBF16}}, {19}, 19008, Epilogue::kAccumulate, true)};
  for (const Scheme& scheme : schemes()) {
    // Among so many inputs, the last bit of a norm would flip some code of a rounding that follows it.
    layers.push_back(random_layer(scheme, {35}, 6208, Epilogue::kStore, !scheme.activations));
    layers.push_back(random_layer(scheme, {19}, 19008, Epilogue::kAccumulate, false));
  }
  for (const LinearLayer& layer : layers) {
    const std::vector<float> input = random_values(kMaxRows * layer.problem.inputs, 8);
    const int columns = layer.problem.output_columns();
    const std::vector<float> expected = apply(oracle, *oracle.load(kEmulation, layer), layer, input);
    for_each_kernel(layer, exact, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, exact);
      const auto linear = rig.load(kernel, layer);
      for (const int rows : {1, 2, 5, kMaxRows}) {
        const auto actual = apply(rig, *linear, layer, rows_of(input, layer.problem.inputs, {0, rows}));
        EXPECT_LT(worst_row_error(actual, rows_of(expected, columns, {0, rows}), columns), tolerance(platform, layer))
            << rows << " rows";
      }
    });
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
        const std::vector<float> together = apply(one, *one.load(kernel, layer), layer, input);
        const auto linear = three.load(kernel, layer);
        for (const Range rows : {Range{0, 1}, Range{140, 141}, Range{5, 7}, Range{9, 22}, Range{50, 91}}) {
          EXPECT_EQ(apply(three, *linear, layer, rows_of(input, layer.problem.inputs, rows)),
                    rows_of(together, layer.problem.output_columns(), rows));
        }
      });
    }
  }
}

// The long layers go round a GPU block's ring many times, and the tall ones have more tiles than it has blocks.
TEST_P(LinearKernels, GiveTheSameBitsWithEveryTile) {
  const Rig oracle(detect_platform("cpu"), {});
  const Arithmetic exact{.may_approximate = false};
  std::vector<LinearLayer> layers = {random_layer({mx_format(kE2M1)}, {9003}, 192, Epilogue::kAccumulate, false),
                                     random_layer({{kBF16}}, {9003}, 192, Epilogue::kStore, false)};
  for (const Scheme& scheme : schemes())
    layers.push_back(random_layer(scheme, {142, 142}, 2880, Epilogue::kGated, false));
  for (const LinearLayer& layer : layers) {
    const int inputs = layer.problem.inputs;
    const int columns = layer.problem.output_columns();
    const int max_rows = inputs < 200 ? 601 : 203;
    const std::vector<float> input = random_values(max_rows * inputs, 6);
    const auto emulation = oracle.load(kEmulation, layer);
    for_each_kernel(layer, exact, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, exact);
      const auto linear = rig.load(kernel, layer);
      for (const int rows : {2, 23, 101, max_rows}) {
        if (linear->legal_tiles(rows).empty()) continue;
        linear->tiles = {};
        const std::vector<float> usual = apply(rig, *linear, layer, rows_of(input, inputs, {0, rows}));
        const Range last = {rows - 2, rows};
        const std::vector<float> expected = apply(oracle, *emulation, layer, rows_of(input, inputs, last));
        EXPECT_LT(worst_row_error(rows_of(usual, columns, last), expected, columns), tolerance(platform, layer));
        for (const Tile tile : linear->legal_tiles(rows)) {
          linear->tiles = everywhere(tile);
          EXPECT_TRUE(apply(rig, *linear, layer, rows_of(input, inputs, {0, rows})) == usual)
              << rows << " rows, " << to_string(tile);
        }
      }
    });
  }
}

// A GPU cuts these into segments of K, which a cluster, a lone block and the kernel for one token must add alike.
TEST_P(LinearKernels, GiveOneTokenTheBitsOfEveryTileOnLongLayers) {
  const Arithmetic arithmetic{.batch_invariant = true};
  std::vector<LinearLayer> layers = {
      random_layer({{kInt4, kBF16, 128, true}}, {2400, 2400}, 2944, Epilogue::kGated, true),
      random_layer({{kInt4, kBF16, 192, true}}, {50}, 2880, Epilogue::kStore, true),
      random_layer({{kInt4, kBF16, 64, true}}, {18900, 18900}, 704, Epilogue::kGated, true),
      random_layer({{kBF16}}, {70003}, 192, Epilogue::kStore, true)};
  for (const Scheme& scheme : schemes()) {
    layers.push_back(random_layer(scheme, {35}, 6208, Epilogue::kStore, true));
    layers.push_back(random_layer(scheme, {19}, 19008, Epilogue::kAccumulate, false));
  }
  for (const LinearLayer& layer : layers) {
    constexpr int kRows = 5;
    const std::vector<float> input = random_values(kRows * layer.problem.inputs, 9);
    for_each_kernel(layer, arithmetic, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, arithmetic);
      const auto linear = rig.load(kernel, layer);
      const std::vector<float> alone = apply(rig, *linear, layer, rows_of(input, layer.problem.inputs, {0, 1}));
      for (const Tile tile : linear->legal_tiles(kRows)) {
        linear->tiles = everywhere(tile);
        EXPECT_TRUE(rows_of(apply(rig, *linear, layer, input), layer.problem.output_columns(), {0, 1}) == alone)
            << to_string(tile);
      }
    });
  }
}

// With hundreds of rows, or a long one, each thread of a GPU's prologue holds several parts of its row.
TEST_P(LinearKernels, GiveARowTheSameBitsAmongHundreds) {
  constexpr int kRows = 301;
  constexpr Range kLast = {kRows - 2, kRows};
  const Rig oracle(detect_platform("cpu"), {});
  const Arithmetic arithmetic{.may_approximate = false, .batch_invariant = true};
  for (const int inputs : {96, 2912, 8192, 9248, 32800}) {
    const std::vector<float> input = random_values(kRows * inputs, 10);
    const InputTransform rotated{random_values(inputs, 1), Rotation::hadamard(32)};
    for (const Scheme& scheme :
         {Scheme{{kBF16}, std::nullopt, rotated}, Scheme{mx_format(kE2M1), activation_rounding_named("mxfp4"), rotated},
          Scheme{mx_format(kE4M3), activation_rounding_named("mxfp8")}}) {
      const LinearLayer layer = random_layer(scheme, {19}, inputs, Epilogue::kStore, inputs < 10000);
      const std::vector<float> last = rows_of(input, inputs, kLast);
      const std::vector<float> expected = apply(oracle, *oracle.load(kEmulation, layer), layer, last);
      for_each_kernel(layer, arithmetic, [&](const Platform& platform, const std::string& kernel) {
        const Rig rig(platform, arithmetic);
        const auto linear = rig.load(kernel, layer);
        const std::vector<float> actual = rows_of(apply(rig, *linear, layer, input), 19, kLast);
        EXPECT_LT(worst_row_error(actual, expected, 19), tolerance(platform, layer));
        EXPECT_EQ(apply(rig, *linear, layer, last), actual);
      });
    }
  }
}

// MXFP4 whose second block in each row has a much smaller scale.
class FaintBlock : public WeightSource {
 public:
  explicit FaintBlock(float factor) : WeightSource(mx_format(kE2M1), 40, 96), factor_(factor) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    RandomWeights(format(), 40, 96, 1).read(rows, columns, panel);
    for (int row = 0; row < panel.rows; ++row) panel.scales[panel.group_index(row, 1)] *= factor_;
  }

 private:
  float factor_;
};

// Around 2^-26, FP8 can no longer hold the block beside the others.
TEST_P(LinearKernels, KeepEveryBlockWhateverTheSpreadOfItsRowsScales) {
  const Rig oracle(detect_platform("cpu"), {});
  std::vector<float> input = random_values(20 * 96, 7);
  for (size_t i = 0; i < input.size(); ++i) input[i] *= i % 96 / kMxBlock == 1 ? 1 : 0;
  for (const int exponent : {-12, -25, -26, -27, -60}) {
    const LinearLayer layer{{{mx_format(kE2M1), activation_rounding_named("mxfp4")}, 40, 96},
                            {{std::make_shared<FaintBlock>(power_of_two(exponent)), {}}}};
    const std::vector<float> expected = apply(oracle, *oracle.load(kEmulation, layer), layer, input);
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, {});
      EXPECT_LT(worst_row_error(apply(rig, *rig.load(kernel, layer), layer, input), expected, 40),
                tolerance(platform, layer))
          << exponent;
    });
  }
}

TEST_P(LinearKernels, KeepANonFiniteInputInItsOwnRow) {
  for (const Scheme& scheme : schemes()) {
    const LinearLayer layer = random_layer(scheme, {40}, 96, Epilogue::kStore, false);
    std::vector<float> input = random_values(20 * 96, 5);
    input[96 + 50] = std::nanf("");
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, {});
      const auto linear = rig.load(kernel, layer);
      for (const int rows : {3, 20}) {
        const std::vector<float> output = apply(rig, *linear, layer, rows_of(input, 96, {0, rows}));
        for (int i = 0; i < rows * 40; ++i) ASSERT_EQ(std::isfinite(output[i]), i / 40 != 1) << i;
      }
    });
  }
}

TEST_P(LinearKernels, LookUpTheRowsOfATiedHead) {
  for (const Element element : {kBF16, kF16, kF32}) {
    const LinearLayer layer = random_layer({{element}}, {91}, 104, Epilogue::kStore, true);
    // Its rows are those of tokens 10 to 100.
    Step step{.tokens = {100, 10, 27, 9, 101}, .sequences = {{.rows = 5}}, .pages = {0, 0}};
    WeightPanel table;
    layer.read_rows({0, 91}, table);
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, {});
      const auto linear = rig.load(kernel, layer);
      const Matrix output = rig.poisoned(kF32, 5, 104);
      rig.run(step, [&] { linear->look_up(output, 10); });
      const std::vector<float> rows = rig.read(output, 5);
      for (int i = 0; i < 5 * 104; ++i) {
        const float weight = i < 3 * 104 ? table.dequantized(step.tokens[i / 104] - 10, i % 104) : 0;
        ASSERT_NEAR(rows[i], weight, platform.device == Device::kCuda ? std::abs(weight) / 256 : 0);
      }
    });
  }
}

NYBBLE_TEST_ON_DEVICES(LinearKernels);

}  // namespace
}  // namespace nybble::test
