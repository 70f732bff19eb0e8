// What the CPU kernels promise beyond the tests that all back ends share.

#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <random>

#include "backends/cpu/amx_self_test.h"
#include "backends/cpu/backend.h"
#include "backends/reference/emulation.h"
#include "formats/quantizer.h"
#include "kernels/amx_model.h"
#include "kernels/linear_case.h"
#include "support/expect_error.h"

namespace nybble::test {
namespace {

using enum Element;

// Weights with chosen codes, and one scale and zero point a row.
class ChosenWeights : public WeightSource {
 public:
  struct Row {
    std::function<int(int column)> code;
    float scale = 1;
    int zero = 0;
  };

  ChosenWeights(const WeightFormat& format, int columns, std::vector<Row> rows)
      : WeightSource(format, static_cast<int>(rows.size()), columns), chosen_(std::move(rows)) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    panel.reshape(format(), rows.size(), columns.size());
    for (int row = 0; row < panel.rows; ++row) {
      const Row& chosen = chosen_[rows.begin + row];
      for (int i = 0; i < panel.columns; ++i) panel.codes[panel.index(row, i)] = chosen.code(columns.begin + i);
      for (int group = 0; group < panel.groups; ++group) {
        panel.scales[panel.group_index(row, group)] = chosen.scale;
        if (format().zero_points) panel.zeros[panel.group_index(row, group)] = chosen.zero;
      }
    }
  }

 private:
  std::vector<Row> chosen_;
};

LinearLayer chosen_layer(const Scheme& scheme, int inputs, const std::vector<ChosenWeights::Row>& rows) {
  return {{scheme, static_cast<int>(rows.size()), inputs},
          {{std::make_shared<ChosenWeights>(scheme.weights, inputs, rows)}}};
}

class CpuKernels : public DeviceTest {
 protected:
  // Every fast kernel must give the emulation's very values, for one row at a time and for all rows at once.
  void expect_exact(const LinearLayer& layer, const std::vector<float>& input, const Arithmetic& arithmetic) {
    const Rig oracle(platforms_.front(), {});
    const std::vector<float> expected = apply(oracle, *oracle.load(kEmulation, layer), layer, input);
    for (const Platform& platform : platforms_) {
      const Rig rig(platform, arithmetic);
      const auto kernels = accepting(kernel_table().linear, platform, layer.problem, arithmetic);
      EXPECT_FALSE(kernels.empty());
      for (const std::string& kernel : kernels) {
        SCOPED_TRACE(fmt::format("{} {}: {}", kernel, platform.simd, describe(layer)));
        const auto linear = rig.load(kernel, layer);
        std::vector<float> one_by_one;
        for (auto row = input.begin(); row != input.end(); row += layer.problem.inputs) {
          const std::vector<float> output = apply(rig, *linear, layer, {row, row + layer.problem.inputs});
          one_by_one.insert(one_by_one.end(), output.begin(), output.end());
        }
        EXPECT_EQ(one_by_one, expected);
        EXPECT_EQ(apply(rig, *linear, layer, input), expected);
      }
    }
  }
};

TEST_P(CpuKernels, RoundActivationsToTheEmulationsCodes) {
  constexpr int kInputs = 96;
  std::vector<ChosenWeights::Row> identity(kInputs);
  for (int row = 0; row < kInputs; ++row) identity[row].code = [row](int i) { return i == row ? encode(kE2M1, 1) : 0; };
  // Multiples of 1/32 make many ties. Some rows have a wide range, some are tiny or huge, and one is zero.
  std::mt19937 generator(1);
  std::vector<float> input(kInputs);
  for (int row = 1; row < 40; ++row) {
    for (const float value : random_values(kInputs, row, 3)) {
      const int exponent = (row % 5 - 2) * 45 - static_cast<int>(row % 3 == 0 ? generator() % 20 : 0);
      input.push_back(std::ldexp(std::round(value * 32) / 32, exponent));
    }
  }
  std::vector<ActivationRounding> roundings = {{kInt8, ScaleRule::kAbsMax, 0}, {kInt8, ScaleRule::kAbsMax, 64}};
  for (const Element element : {kE2M1, kE2M3, kE3M2, kE4M3, kE5M2}) {
    for (const ScaleRule rule : {ScaleRule::kEven, ScaleRule::kFloor, ScaleRule::kCeil, ScaleRule::kRceil}) {
      roundings.push_back({element, rule});
    }
    roundings.push_back({element, ScaleRule::kAbsMax, 0});
    roundings.push_back({element, ScaleRule::kAbsMax, 16});
  }
  for (const ActivationRounding& rounding : roundings) {
    expect_exact(chosen_layer({mx_format(kE2M1), rounding}, kInputs, identity), input, {.float32 = true});
  }
}

TEST_P(CpuKernels, DoNotOverflowOnTheLargestCodes) {
  // With a scale of 1, these round to 127 and -128.
  std::vector<float> input;
  for (const int period : {1, 2, 4, 64}) {
    for (const float sign : {1.0F, -1.0F}) {
      for (int i = 0; i < 64; ++i) input.push_back(i / period % 2 == 0 ? sign * 127.5F : sign * -127.5F);
    }
  }
  for (const WeightFormat& format :
       {mx_format(kE2M1), WeightFormat{kInt4, kF16, 32, true}, WeightFormat{kInt4, kF16, 16, true}, WeightFormat{kInt8},
        WeightFormat{kInt8, kF16, 32, true}}) {
    const int top = (1 << bit_width(format.element)) - 1;
    std::vector<ChosenWeights::Row> rows;
    for (const int code : {0, top / 2, top}) {
      for (const int zero : {0, top})
        rows.push_back({[code](int) { return code; }, format.is_mx() ? 2.0F : -2.0F, zero});
    }
    expect_exact(chosen_layer({format, activation_rounding_named("int8")}, 64, rows), input, {.float32 = true});
  }
}

TEST_P(CpuKernels, MultiplyEveryPairOfE3m2ValuesExactly) {
  constexpr int kCodes = 64;
  std::vector<ChosenWeights::Row> rows(kCodes);
  std::vector<float> input;
  for (int code = 0; code < kCodes; ++code) {
    rows[code].code = [code](int) { return code; };
    // The largest value pins the block's scale at 1.
    input.push_back(minifloat(kE3M2).max);
    input.insert(input.end(), kMxBlock - 1, decode(kE3M2, code));
  }
  const Scheme scheme = {mx_format(kE3M2), ActivationRounding{kE3M2, ScaleRule::kEven}};
  expect_exact(chosen_layer(scheme, kMxBlock, rows), input, {.float32 = true});
}

TEST_P(CpuKernels, DecodeEveryFiniteCodeInEveryPlace) {
  constexpr int kInputs = 32;
  std::vector<float> identity(kInputs * kInputs);
  for (int i = 0; i < kInputs; ++i) identity[i * kInputs + i] = 1;
  for (const Element element : {kE2M1, kE2M3, kE3M2, kE4M3, kE5M2}) {
    const int codes = 1 << bit_width(element);
    std::vector<ChosenWeights::Row> rows(codes);
    for (int row = 0; row < codes; ++row) {
      rows[row].code = [=](int i) { return std::isfinite(decode(element, (row + i) % codes)) ? (row + i) % codes : 0; };
    }
    const Scheme scheme = {mx_format(element), activation_rounding_named("mxfp4")};
    expect_exact(chosen_layer(scheme, kInputs, rows), identity, {.float32 = true});
  }
}

TEST_P(CpuKernels, CountTheirWork) {
  const LinearLayer layer = random_layer({mx_format(kE2M1)}, {128}, 96, Epilogue::kStore, false);
  for (const Platform& platform : platforms_) {
    const Rig rig(platform, {});
    apply(rig, *rig.load("cpu_int8", layer), layer, random_values(5 * 96, 1));
    EXPECT_EQ(rig->work().bytes, 128 * 3 * 17);
    EXPECT_EQ(rig->work().products, 5 * 128 * 96);
  }
}

TEST_P(CpuKernels, GiveTheSameBitsForLongBatchesAndWideLayers) {
  constexpr int kRows = 601;
  for (const WeightFormat& format : {WeightFormat{kBF16}, WeightFormat{kInt4, kF32, 96}}) {
    const LinearLayer layer = random_layer({format}, {1111, 1111}, 130, Epilogue::kGated, true);
    const std::vector<float> input = random_values(kRows * 130, 2);
    for (const Platform& platform : platforms_) {
      const Rig rig(platform, {});
      const auto linear = rig.load(accepting(kernel_table().linear, platform, layer.problem, {}).at(0), layer);
      const std::vector<float> together = apply(rig, *linear, layer, input);
      for (int rows = 1; rows <= 7; ++rows) {
        EXPECT_TRUE(apply(rig, *linear, layer, {input.end() - rows * 130, input.end()}) ==
                    std::vector<float>(together.end() - rows * 1111, together.end()))
            << platform.simd << ", " << rows << " rows";
      }
    }
  }
}

TEST_P(CpuKernels, DrawWhatTheEmulationDrawsAtTheEdges) {
  constexpr int kRows = 600;
  std::mt19937 generator(3);
  const auto pick = [&](std::initializer_list<float> values) { return values.begin()[generator() % values.size()]; };
  for (const int vocabulary : {1, 7, 1024, 1500}) {
    Step step{.tokens = std::vector<int32_t>(kRows),
              .sequences = {{.rows = kRows}},
              .output_rows = std::vector<int32_t>(kRows)};
    std::vector<float> logits;
    for (int row = 0; row < kRows; ++row) {
      step.sampling.push_back({.temperature = pick({0, 1e-30F, 0.01F, 1, 1, 100, 1e30F}),
                               .min_p = pick({0, 0, 1e-9F, 0.5F, 1}),
                               .top_k = static_cast<int32_t>(pick({0, 0, 1, 6, 1000})),
                               .top_p = pick({1, 1, 1e-6F, 0.25F, 0.5F, 0.999F}),
                               .noise_key = random_bits(vocabulary, row)});
      // Whole numbers are full of ties, and a large offset leaves few bits for the noise.
      const float offset = pick({0, 0, -3e7F});
      for (const float value : random_values(vocabulary, row, pick({1e-3F, 1, 30}))) {
        logits.push_back(offset + (row % 2 == 0 ? std::round(value) : value));
      }
    }
    std::vector<int32_t> expected(kRows);
    for (int row = 0; row < kRows; ++row) {
      expected[row] =
          reference::draw_token(std::span(logits).subspan(row * vocabulary, vocabulary), step.sampling[row]);
    }
    for (const Platform& platform : platforms_) {
      const Rig rig(platform, {});
      const Matrix matrix = rig.matrix(kF32, vocabulary, logits);
      EXPECT_EQ(rig.run(step, [&] { rig->sample(matrix); }), expected) << platform.simd;
    }
  }
}

NYBBLE_TEST_ON(CpuKernels, "cpu");

// These run on the instructions themselves, or else on their model.
class Amx : public testing::Test {
 protected:
  void SetUp() override {
    if (!can_model_amx()) GTEST_SKIP() << "needs avx512_bf16";
  }

  // With whole tiles, and ends of every height that is treated apart. Inputs leave an odd count of blocks over.
  static constexpr std::array kRowCounts = {12, 17, 39, 64};
  static constexpr int kInputs = 340;
  static std::vector<float> run(const char* simd, const char* kernel, const LinearLayer& layer, int rows) {
    const Rig rig(named_platform(simd), {});
    std::vector<float> input = random_values(size_t{kInputs} * kRowCounts.back(), 1);
    input.erase(input.begin(), input.end() - rows * kInputs);
    return apply(rig, *rig.load(kernel, layer), layer, input);
  }
};

TEST_F(Amx, PassesItsSelfTest) {
  start_amx_model();
#if defined(__x86_64__)
  EXPECT_TRUE(cpu::amx::passes_self_test());
#endif
}

TEST_F(Amx, GivesTheBitsOfVnniForBytes) {
  for (const Scheme& scheme : {Scheme{mx_format(kE2M1)}, Scheme{kNvfp4}, Scheme{{kInt4, kF16, 64, true}},
                               Scheme{mx_format(kE2M3)}, Scheme{{kInt8, kF32}, activation_rounding_named("int8")}}) {
    const LinearLayer layer = random_layer(scheme, {37, 37}, kInputs, Epilogue::kGated, true);
    for (const int rows : kRowCounts) {
      EXPECT_TRUE(run("amx", "cpu_int8", layer, rows) == run("avx512_vnni", "cpu_int8", layer, rows))
          << describe(layer) << ", " << rows << " rows";
    }
  }
}

// The inputs are exact in bf16.
TEST_F(Amx, MultipliesAlikeForAnyCountOfRows) {
  constexpr int kOutputs = 70;
  for (const Scheme& scheme :
       {Scheme{{kBF16}}, Scheme{mx_format(kE4M3)}, Scheme{mx_format(kE2M3), activation_rounding_named("mxfp6")},
        Scheme{{kInt4, kF16, 128, true}, activation_rounding_named("int8")},
        Scheme{mx_format(kE2M1), activation_rounding_named("mxfp8")},
        Scheme{mx_format(kE2M1), activation_rounding_named("mxfp4")},
        Scheme{{kE4M3, kF32}, ActivationRounding{kE4M3, ScaleRule::kAbsMax, 128}}}) {
    const LinearLayer layer = random_layer(scheme, {kOutputs}, kInputs, Epilogue::kAccumulate, false);
    const std::vector<float> all = run("amx", "cpu_amx", layer, kRowCounts.back());
    EXPECT_LT(worst_row_error(all, run("avx512_vnni", "emulation", layer, kRowCounts.back()), kOutputs), 1e-5);
    for (const int rows : {1, 2, 3, 4, 5, 39})
      EXPECT_TRUE(run("amx", "cpu_amx", layer, rows) == std::vector(all.end() - rows * kOutputs, all.end())) << rows;
  }
}

// Any codes, under scales that differ by up to 2^spread. For bf16 the codes themselves do.
class ScatteredWeights : public WeightSource {
 public:
  ScatteredWeights(const WeightFormat& format, int rows, int columns, int spread)
      : WeightSource(format, rows, columns), spread_(spread) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    const Element element = format().element;
    panel.reshape(format(), rows.size(), columns.size());
    for (int row = 0; row < panel.rows; ++row) {
      const auto bits = [&](int index) { return random_bits(rows.begin + row, index); };
      const auto scale = [&](int index) { return std::ldexp(1.0F, -static_cast<int>(bits(-1 - index) % spread_)); };
      for (int i = 0; i < panel.columns; ++i) {
        const auto code = static_cast<uint32_t>(bits(columns.begin + i) % (1 << std::min(8, bit_width(element))));
        if (element == kBF16) {
          panel.values[panel.index(row, i)] = (code - 128.0F) * scale(0);
        } else {
          panel.codes[panel.index(row, i)] = std::isfinite(decode(element, code)) ? code : 0;
        }
      }
      for (int group = 0; group < panel.groups; ++group) {
        panel.scales[panel.group_index(row, group)] = scale(group);
        if (format().zero_points) panel.zeros[panel.group_index(row, group)] = bits(group) % 16;
      }
    }
  }

 private:
  int spread_;
};

// A few rows take the vectors, which must round as the tiles do even where numbers are huge, tiny or far apart.
TEST_F(Amx, GivesTheTilesBitsOnTheVectorsAtEveryMagnitude) {
  constexpr int kOutputs = 128;
  constexpr int kRows = 24;
  std::mt19937 generator(1);
  std::vector<float> input = random_values(size_t{kRows} * kInputs, 1);
  for (size_t i = 0; i < input.size(); ++i) {
    const size_t row = i / kInputs;
    const int of_block = row % 2 == 0 ? 0 : static_cast<int>(random_bits(row, i % kInputs / 32) % 70);
    const int own = row % 3 == 0 ? 0 : static_cast<int>(generator() % (row % 3 * 30));
    // The first row has the largest sums that a block can.
    input[i] =
        row == 0 ? 1.999F : std::ldexp(input[i] * 1.001F, std::array{0, 100, -60, -125}[row / 6] - of_block - own);
  }
  const Rig rig(named_platform("amx"), {});
  for (const WeightFormat& format :
       {WeightFormat{kBF16}, mx_format(kE2M1), mx_format(kE2M3), mx_format(kE3M2), mx_format(kE4M3), mx_format(kE5M2),
        WeightFormat{kE4M3, kF32}, WeightFormat{kInt4, kF32, 256, true}}) {
    for (const int spread : {1, 127}) {
      const LinearLayer layer = {{{format}, kOutputs, kInputs},
                                 {{std::make_shared<ScatteredWeights>(format, kOutputs, kInputs, spread)}}};
      const auto linear = rig.load("cpu_amx", layer);
      const std::vector<float> together = apply(rig, *linear, layer, input);
      for (int first = 0, rows = 1; first + rows <= kRows; first += rows, rows = rows % 4 + 1) {
        EXPECT_TRUE(apply(rig, *linear, layer, {&input[first * kInputs], input.data() + (first + rows) * kInputs}) ==
                    std::vector<float>(&together[first * kOutputs], together.data() + (first + rows) * kOutputs))
            << describe(layer) << ", spread " << spread << ", from row " << first;
      }
    }
  }
}

// Several panels share a task, and pass over its inputs in more than one span.
TEST_F(Amx, MatchesTheEmulationOnALongLayer) {
  constexpr int kOutputs = 300;
  constexpr int kLongInputs = 10100;
  const LinearLayer layer = random_layer({mx_format(kE2M1), activation_rounding_named("mxfp4")}, {kOutputs},
                                         kLongInputs, Epilogue::kStore, false);
  const std::vector<float> input = random_values(size_t{33} * kLongInputs, 1);
  const auto on = [&](const char* simd, const char* kernel) {
    const Rig rig(named_platform(simd), {});
    return apply(rig, *rig.load(kernel, layer), layer, input);
  };
  EXPECT_LT(worst_row_error(on("amx", "cpu_amx"), on("avx512_vnni", "emulation"), kOutputs), 1e-5);
}

TEST(CpuTable, KeepsWeightsWithinThreePercentOfTheirPackedSize) {
  for (const char* simd : {"avx2", "avx512", "neon"}) {
    for (const auto& [outputs, inputs] : {std::pair{960, 576}, {576, 1536}, {5760, 2880}, {151936, 4096}}) {
      for (const char* name : {"mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8", "int4", "int8"}) {
        const LinearProblem problem{{quantizer_format(name, inputs)}, outputs, inputs};
        const Selection selection = select_linear(kernel_table(), named_platform(simd), problem, {}, {});
        EXPECT_FALSE(selection.emulated());
        EXPECT_LE(selection.bytes, 1.03 * problem.scheme.weights.packed_bytes(outputs, inputs)) << simd << " " << name;
      }
    }
  }
}

TEST(CpuTable, SaysWhyTheIntegerKernelIsRefused) {
  const auto reason = [](const Scheme& scheme, const Arithmetic& arithmetic, const char* platform = "avx2") {
    return cpu::kernels().linear.at(1).supports(named_platform(platform), {scheme, 64, 96}, arithmetic).value_or("");
  };
  const WeightFormat mxfp4 = mx_format(kE2M1);
  EXPECT_EQ(reason({mxfp4}, {}), "");
  EXPECT_EQ(reason({mxfp4, activation_rounding_named("mxfp4")}, {.float32 = true, .may_approximate = false}), "");
  EXPECT_EQ(reason({mxfp4}, {}, "h100"), "runs on a CPU, not on h100");
  EXPECT_THAT(reason({mxfp4}, {.float32 = true}), testing::HasSubstr("--dtype float32"));
  EXPECT_THAT(reason({mxfp4}, {.may_approximate = false}), testing::HasSubstr("--activations none"));
  EXPECT_EQ(reason({mxfp4, activation_rounding_named("fp8")}, {}), "e4m3 activations are not exact in int8");
  const ActivationRounding e3m2 = {kE3M2, ScaleRule::kEven};
  EXPECT_EQ(reason({mx_format(kE3M2), e3m2}, {.float32 = true}), "");
  EXPECT_EQ(reason({mxfp4, e3m2}, {}), "e3m2 activations are not exact in int8");
  EXPECT_EQ(reason({{kInt8, kF16, 48}}, {}), "weight groups of 48 are not a multiple of 32");
  EXPECT_EQ(reason({{kBF16}}, {}), "does not take bf16 weights");
}

class CpuSimdSetting : public testing::Test {
 protected:
  static Platform detect_with(const std::string& name) {
    ::setenv(kName, name.c_str(), 1);
    return detect_platform("cpu");
  }
  void TearDown() override { ::setenv(kName, before_.c_str(), 1); }

 private:
  static constexpr const char* kName = "NYBBLE_CPU_SIMD";
  std::string before_ = std::getenv(kName) == nullptr ? "" : std::getenv(kName);
};

TEST_F(CpuSimdSetting, IsObeyedOrIsAnError) {
  const std::vector<std::string> runnable = cpu::runnable_simd();
  ASSERT_FALSE(runnable.empty());
  EXPECT_EQ(detect_with("").simd, runnable.front());
  for (const std::string& name : runnable) EXPECT_EQ(detect_with(name).simd, name);
  EXPECT_ERROR(detect_with("mmx"), "NYBBLE_CPU_SIMD mmx is unknown");
  EXPECT_ERROR(detect_with(runnable.back() == "neon" ? "AVX2" : "NEON"), "is not supported");
}

}  // namespace
}  // namespace nybble::test
