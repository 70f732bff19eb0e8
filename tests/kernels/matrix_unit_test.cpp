// OpenCL's GEMM on matrix units, through the device's own, or else through the plain instance. test_matrix_units.py
// checks the others.

#include "backends/opencl/self_test.h"
#include "backends/opencl/sources.h"
#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using enum Element;

class MatrixUnits : public DeviceTest {
 protected:
  static Platform with_unit() {
    Platform platform = detect_platform("opencl");
    if (platform.extensions.matrix_unit == MatrixUnit::kNone) platform.extensions.matrix_unit = MatrixUnit::kPlain;
    return platform;
  }

  // A device that compiles slowly gets one format of each way to decode.
  static std::vector<WeightFormat> formats() {
    if (with_unit().extensions.matrix_unit == MatrixUnit::kPlain)
      return {{kInt4, kF16, 16, true}, {kE4M3, kF32, 128, false, 128}};
    std::vector<WeightFormat> all = packed_formats();
    all.insert(all.end(), {{kBF16}, {kF16}, {kF32}});
    return all;
  }

  static constexpr double kTolerance = 0.006;  // of bf16, as on CUDA
};

TEST_P(MatrixUnits, MatchTheEmulationOnOddShapes) {
  const Rig oracle(detect_platform("cpu"), {});
  const Rig rig(with_unit(), {});
  for (const WeightFormat& format : formats()) {
    for (const LinearLayer& layer : {random_layer({format}, {131}, 328, Epilogue::kAccumulate, false),
                                     random_layer({format}, {52, 52}, 32, Epilogue::kGated, true)}) {
      const auto linear = rig.load("opencl_matrix", layer);
      for (const int rows : {5, 37}) {
        const std::vector<float> input = random_values(size_t{1} * rows * layer.problem.inputs, 3);
        EXPECT_LT(worst_row_error(apply(rig, *linear, layer, input),
                                  apply(oracle, *oracle.load(kEmulation, layer), layer, input),
                                  layer.problem.output_columns()),
                  kTolerance * (layer.norm ? 2.5 : 1))
            << describe(layer) << ", " << rows << " rows";
      }
    }
  }
}

TEST_P(MatrixUnits, GiveExpertsTheSameBitsWithEveryTile) {
  constexpr int kCount = 3;
  constexpr int kTokens = 215;
  constexpr int kColumns = 139;
  constexpr int kDepth = 272;
  GroupedLinear grouped{.routing = {{{kCount, 2}}}, .reads_tokens = true};
  for (int expert = 0; expert < kCount; ++expert)
    grouped.members.push_back(random_layer({formats().front()}, {kColumns}, kDepth, Epilogue::kStore, false, expert));
  const auto run = [&](const Rig& rig, Linear& linear) {
    const Matrix output = rig.poisoned(kF32, 2 * kTokens, kColumns);
    const auto router = rig->load_router(grouped.routing.value());
    router->route(rig.matrix(kF32, kCount, random_values(size_t{kTokens} * kCount, 1)), kTokens);
    linear.apply(rig.matrix(kF32, kDepth, random_values(size_t{kTokens} * kDepth, 2)), output, kTokens);
    return rig.read(output, 2 * kTokens);
  };
  const Rig oracle(detect_platform("cpu"), {});
  const Rig rig(with_unit(), {});
  const auto linear = rig.load("opencl_matrix_moe", grouped);
  const std::vector<float> first = run(rig, *linear);
  EXPECT_LT(worst_row_error(first, run(oracle, *oracle.load(kEmulation, grouped)), kColumns), kTolerance);
  EXPECT_GT(linear->legal_tiles(kTokens).size(), 2);
  for (const Tile tile : linear->legal_tiles(kTokens)) {
    linear->tiles = everywhere(tile);
    EXPECT_TRUE(run(rig, *linear) == first) << to_string(tile);
  }
}

TEST_P(MatrixUnits, AreRefusedWithAWrongLayout) {
  Platform platform = with_unit();
  std::string source = opencl::source_of("test_matrix_unit");
  EXPECT_EQ(opencl::test_matrix_unit(platform, source), SelfTest::kPassed);
  constexpr std::string_view kRight = "16 * row_of(lane, row) +";
  source.replace(source.find(kRight), kRight.size(), "16 * (row_of(lane, row) ^ 1) +");
  platform.extensions.matrix_test = opencl::test_matrix_unit(platform, source);
  const Selection selection = select_linear(kernel_table(), platform, {{{kBF16}}, 64, 64}, {}, {});
  EXPECT_EQ(selection.kernel, "opencl_fused");
  EXPECT_TRUE(selection.refused.back().reason.ends_with("gave wrong sums")) << selection.refused.back().reason;
}

// Both sides are exact there. A device without scaled MFMA runs its model. The second layer's inputs are split.
TEST_P(MatrixUnits, MultiplyMxCodesAsTheyAre) {
  Platform platform = with_unit();
  if (platform.extensions.matrix_unit != MatrixUnit::kCdna4) platform.extensions.matrix_unit = MatrixUnit::kPlain;
  std::string source = opencl::source_of("test_scaled_unit");
  EXPECT_EQ(opencl::test_scaled_unit(platform, source), SelfTest::kPassed);
  constexpr std::string_view kRight = "row[4 + sharer]";
  source.replace(source.find(kRight), kRight.size(), "row[7 - sharer]");
  EXPECT_EQ(opencl::test_scaled_unit(platform, source), SelfTest::kDisagreed);

  const Rig oracle(detect_platform("cpu"), {});
  const Rig rig(platform, {});
  for (const auto& [weights, input, inputs] : {std::tuple(kE2M1, kE2M1, 160), {kE4M3, kE2M3, 328}}) {
    const LinearLayer layer =
        random_layer({mx_format(weights), ActivationRounding{input}}, {37}, inputs, Epilogue::kAccumulate, false);
    const std::vector<float> rows = random_values(size_t{35} * inputs, 3);
    EXPECT_LT(worst_row_error(apply(rig, *rig.load("opencl_matrix", layer), layer, rows),
                              apply(oracle, *oracle.load(kEmulation, layer), layer, rows), 37),
              1e-5)
        << describe(layer);
  }
}

NYBBLE_TEST_ON(MatrixUnits, "opencl");

}  // namespace
}  // namespace nybble::test
