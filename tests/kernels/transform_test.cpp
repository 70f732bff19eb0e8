// Prescales, rotations and reordering.

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

// A random matrix of `dense` squared entries times Sylvester's, which is what a stored matrix may be.
Rotation random_rotation(int dense, int sylvester) {
  const std::vector<float> entries = random_values(dense * dense, dense);
  Rotation rotation =
      Rotation::of_matrix(dense * sylvester, 1 / std::sqrt(dense * sylvester), [&](int i, std::span<float> row) {
        for (int j = 0; j < std::ssize(row); ++j) {
          row[j] = entries[i / sylvester * dense + j / sylvester] *
                   (std::popcount<unsigned>(i % sylvester & j) % 2 == 0 ? 1 : -1);
        }
      });
  EXPECT_EQ(rotation.sylvester(), sylvester);
  return rotation;
}

std::vector<int32_t> random_order(int inputs) {
  std::vector<int32_t> order(inputs);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(1));
  return order;
}

std::vector<std::pair<int, InputTransform>> transforms() {
  std::vector<std::pair<int, InputTransform>> cases = {
      {100, {.prescale = random_values(100, 1)}},
      {100, {.order = random_order(100)}},
      {8200, {.prescale = random_values(8200, 1), .order = random_order(8200)}},
      {96, {random_values(96, 2), Rotation::hadamard(32), random_order(96)}},
      {192, {random_values(192, 2), random_rotation(12, 8), random_order(192)}}};
  for (const int size : {2, 4, 8, 16, 32, 128, 256, 1024})
    cases.push_back({size * (size < 256 ? 11 : 1), {.rotation = Rotation::hadamard(size)}});
  for (const auto& [dense, sylvester] : {std::pair{32, 1}, {13, 1}, {130, 1}, {20, 2}, {12, 32}, {3, 512}}) {
    cases.push_back({dense * sylvester * (sylvester < 32 ? 3 : 1), {.rotation = random_rotation(dense, sylvester)}});
  }
  return cases;
}

class TransformKernels : public DeviceTest {};

TEST_P(TransformKernels, MatchTheEmulation) {
  constexpr int kRows = 6;
  const Arithmetic exact{.may_approximate = false, .batch_invariant = true};
  for (const auto& [inputs, transform] : transforms()) {
    for (const bool normed : {false, true}) {
      const LinearLayer layer =
          random_layer({{Element::kBF16}, std::nullopt, transform}, {150}, inputs, Epilogue::kStore, normed);
      const std::vector<float> input = random_values(kRows * inputs, 3);
      const Rig oracle(detect_platform("cpu"), {});
      const std::vector<float> expected = apply(oracle, *oracle.load(kEmulation, layer), layer, input);
      for (const Platform& platform : platforms_) {
        const Rig rig(platform, exact);
        for (const std::string& kernel : accepting(kernel_table().linear, platform, layer.problem, exact)) {
          SCOPED_TRACE(fmt::format("{} {}: {}", kernel, platform.simd, describe(layer)));
          const auto linear = rig.load(kernel, layer);
          const std::vector<float> together = apply(rig, *linear, layer, input);
          EXPECT_LT(worst_row_error(together, expected, 150), platform.device == Device::kCuda ? 0.006 : 1e-5);
          EXPECT_EQ(apply(rig, *linear, layer, {input.end() - inputs, input.end()}),
                    std::vector<float>(together.end() - 150, together.end()));
          const Rig fastest(platform, {.may_approximate = false});
          const std::vector<float> alone =
              apply(fastest, *fastest.load(kernel, layer), layer, {input.end() - inputs, input.end()});
          EXPECT_LT(worst_row_error(alone, {expected.end() - 150, expected.end()}, 150), tolerance(platform, layer));
        }
      }
    }
  }
}

// Whole numbers under a Hadamard matrix of 16, 64 or 256 are exact in any order, so even the ties must agree.
TEST_P(TransformKernels, RotateBeforeTheyRound) {
  constexpr int kInputs = 256;
  std::vector<float> input = random_values(9 * kInputs, 4, 20);
  for (float& value : input) value = std::round(value);
  for (const int size : {16, 64, 256}) {
    for (const ActivationRounding& rounding :
         {activation_rounding_named("mxfp4"), ActivationRounding{Element::kE4M3, ScaleRule::kRceil, 0},
          ActivationRounding{Element::kInt8, ScaleRule::kStatic, 0, 0.5F, 3}}) {
      const LinearLayer layer = identity_before({{{{}, rounding, {.rotation = Rotation::hadamard(size)}}, 0, kInputs}});
      const Rig oracle(detect_platform("cpu"), {});
      const std::vector<float> expected = apply(oracle, *oracle.load(kEmulation, layer), layer, input);
      for (const Platform& platform : platforms_) {
        const Rig rig(platform, {});
        for (const std::string& kernel : accepting(kernel_table().linear, platform, layer.problem, {})) {
          SCOPED_TRACE(kernel + ": " + describe(layer));
          const auto linear = rig.load(kernel, layer);
          EXPECT_TRUE(apply(rig, *linear, layer, input) == expected);
          EXPECT_EQ(apply(rig, *linear, layer, {input.end() - kInputs, input.end()}),
                    std::vector<float>(expected.end() - kInputs, expected.end()));
        }
      }
    }
  }
}

NYBBLE_TEST_ON_DEVICES(TransformKernels);

}  // namespace
}  // namespace nybble::test
