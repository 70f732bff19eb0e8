// Logits cannot show a wrong rounding under bf16, so the rounded inputs are read back through an identity matrix.

#include <algorithm>

#include "backends/reference/emulation.h"
#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using enum Element;

constexpr int kWidth = 160;

// Every bf16 mantissa under every largest value, which takes in all ties, subnormals and clipping; then zeros, and
// random rows from tiny to huge.
std::vector<float> hard_inputs() {
  std::vector<float> values;
  for (int block = 0; block < 128 * 10; ++block) {
    const int top = 0x4080 + block % 128;
    values.push_back(decode_bf16(top));
    for (int i = 1; i < kMxBlock; ++i) {
      const int below = static_cast<int>(random_bits(block, i) % (i % 4 == 0 ? 2600 : 700));
      values.push_back(decode_bf16(((top - below) & (i % 3 == 0 ? ~7 : ~0)) | (i % 2) << 15));
    }
  }
  values.resize(values.size() + kWidth);
  for (int exponent = -60; exponent <= 60; exponent += 3) {
    for (const float value : random_values(kWidth, exponent, 1)) values.push_back(std::ldexp(value, exponent));
  }
  return values;
}

class ActivationRoundingKernels : public DeviceTest {};

TEST_P(ActivationRoundingKernels, GiveTheEmulationsValuesBitForBit) {
  std::vector<ActivationRounding> roundings = {activation_rounding_named("fp8"), activation_rounding_named("int8")};
  for (const Element element : {kE2M1, kE2M3, kE3M2, kE4M3}) {
    for (const ScaleRule rule : {ScaleRule::kEven, ScaleRule::kFloor, ScaleRule::kCeil, ScaleRule::kRceil})
      roundings.push_back({element, rule});
  }
  const std::vector<float> input = hard_inputs();
  const int rows = static_cast<int>(input.size()) / kWidth;
  for (const ActivationRounding& rounding : roundings) {
    std::vector<float> expected = input;
    for (int row = 0; row < rows; ++row) reference::round_activations(rounding, {&expected[row * kWidth], kWidth});
    const LinearLayer layer = identity_before({{{{}, rounding}, 0, kWidth}});
    for (const Platform& platform : platforms_) {
      for (const std::string& kernel : accepting(kernel_table().linear, platform, layer.problem, {})) {
        const Rig rig(platform, {});
        const Matrix output = rig.poisoned(kF32, rows, kWidth);
        const auto linear = rig->load_linear(kernel, layer);
        linear->apply(rig.matrix(rig->activation_type(), kWidth, input), output, rows);
        const std::vector<float> actual = rig.read(output, rows);
        const size_t at = std::ranges::mismatch(actual, expected).in1 - actual.begin();
        ASSERT_EQ(at, actual.size()) << kernel << ", " << to_string(rounding) << ": " << input[at] << " became "
                                     << actual[at] << ", not " << expected[at];
      }
    }
  }
}

NYBBLE_TEST_ON_DEVICES(ActivationRoundingKernels);

}  // namespace
}  // namespace nybble::test
