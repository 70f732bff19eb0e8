// CUDA's GEMMs on Ada's FP8 mma and on block-scaled mma. An H100 runs the first as it is, and the second through a
// model of the instruction. Under NYBBLE_CUDA_ACT_AS every other sweep takes them too.

#include <cmath>
#include <numeric>

#include "backends/cuda/loaders.h"
#include "backends/cuda/self_test.h"
#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using cuda::NarrowMma;

class NarrowMmaKernels : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    platform_ = platforms_.front();
    if (platform_.compute_capability == 90) platform_.compute_capability = 120;
    if (!has_narrow_mma(platform_.compute_capability, NarrowMma::kFp8)) GTEST_SKIP() << "GPU test skipped: no FP8 mma";
  }

  void for_each_kernel(FunctionRef<void(const Scheme&, const std::string&)> check) const {
    using enum Element;
    std::vector<Scheme> all = schemes();
    all.insert(all.end(), {{mx_format(kE2M1), activation_rounding_named("mxfp8")},
                           {mx_format(kE3M2), ActivationRounding{kE3M2, ScaleRule::kRceil}},
                           {mx_format(kE4M3), activation_rounding_named("mxfp4")}});
    int checked = 0;
    for (const Scheme& scheme : all) {
      const std::string kernel = select_linear(kernel_table(), platform_, {scheme, 256, 256}, {}, {}).kernel;
      if (kernel == "cuda_mma") continue;
      SCOPED_TRACE(kernel + ": " + to_string(scheme));
      check(scheme, kernel);
      ++checked;
    }
    EXPECT_GE(checked, 3);
  }

  const Rig oracle_{detect_platform("cpu"), {}};
  Platform platform_;
};

// The first layer has blocks of 128 tokens, and the others of 64.
TEST_P(NarrowMmaKernels, MatchTheEmulationOnOddShapes) {
  const Rig rig(platform_, {});
  for_each_kernel([&](const Scheme& scheme, const std::string& kernel) {
    for (const auto& [layer, rows] : {std::pair(random_layer(scheme, {8003}, 160, Epilogue::kAccumulate, false), 531),
                                      std::pair(random_layer(scheme, {52, 52}, 576, Epilogue::kGated, true), 141),
                                      std::pair(random_layer(scheme, {67}, 36, Epilogue::kStore, false), 129)}) {
      const std::vector<float> input = random_values(size_t{1} * rows * layer.problem.inputs, 3);
      EXPECT_LT(worst_row_error(apply(rig, *rig.load(kernel, layer), layer, input),
                                apply(oracle_, *oracle_.load(kEmulation, layer), layer, input),
                                layer.problem.output_columns()),
                tolerance(platform_, layer))
          << describe(layer);
    }
  });
}

TEST_P(NarrowMmaKernels, KeepEachRowToItselfWhateverItsSize) {
  constexpr int kInputs = 192;
  constexpr int kOutputs = 40;
  const Rig rig(platform_, {.batch_invariant = true});
  std::vector<float> input = random_values(size_t{4} * kInputs, 5);
  for (int i = 0; i < kInputs; ++i) {
    input[i] *= i < kMxBlock ? 0 : 0x1p-20F;
    input[kInputs + i] *= 0x1p20F;
  }
  input.back() = std::nanf("");
  for_each_kernel([&](const Scheme& scheme, const std::string& kernel) {
    LinearLayer layer = random_layer(scheme, {kOutputs}, kInputs, Epilogue::kStore, false);
    layer.parts.front().bias.clear();
    const std::vector<float> actual = apply(rig, *rig.load(kernel, layer), layer, input);
    std::vector<float> expected = apply(oracle_, *oracle_.load(kEmulation, layer), layer, input);
    expected.resize(size_t{3} * kOutputs);
    EXPECT_LT(worst_row_error(actual, expected, kOutputs), tolerance(platform_, layer));
    EXPECT_TRUE(std::all_of(actual.end() - kOutputs, actual.end(), [](float sum) { return std::isnan(sum); }));
  });
}

// What a wrong layout of lanes does: two inputs of every 16 meet each other's weights.
template <LinearLoader kLoad>
std::unique_ptr<Linear> load_with_wrong_layout(Backend& backend, const GroupedLinear& grouped) {
  GroupedLinear wrong = grouped;
  std::vector<int32_t>& order = wrong.members.front().problem.scheme.transform.order;
  order.resize(grouped.problem().inputs);
  std::iota(order.begin(), order.end(), 0);
  for (size_t i = 0; i < order.size(); i += kNvBlock) std::swap(order[i], order[i + 1]);
  return kLoad(backend, wrong);
}

TEST_P(NarrowMmaKernels, AreRefusedWithAWrongLayout) {
  EXPECT_EQ(test_narrow_mma(platform_, NarrowMma::kFp8, cuda::load_fp8_mma_linear), SelfTest::kPassed);
  EXPECT_EQ(test_narrow_mma(platform_, NarrowMma::kFp8, load_with_wrong_layout<cuda::load_fp8_mma_linear>),
            SelfTest::kDisagreed);
  if (!has_narrow_mma(platform_.compute_capability, NarrowMma::kScaled)) return;
  EXPECT_EQ(test_narrow_mma(platform_, NarrowMma::kScaled, cuda::load_scaled_mma_linear), SelfTest::kPassed);
  EXPECT_EQ(test_narrow_mma(platform_, NarrowMma::kScaled, load_with_wrong_layout<cuda::load_scaled_mma_linear>),
            SelfTest::kDisagreed);
}

NYBBLE_TEST_ON(NarrowMmaKernels, "cuda");

}  // namespace
}  // namespace nybble::test
