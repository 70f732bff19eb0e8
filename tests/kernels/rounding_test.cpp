// Codecs and rounding rules beside their producers' libraries, as tests/oracles/rounding.py recorded them.
// Logits cannot show a wrong rounding under bf16, so a kernel's rounded inputs are read back through an identity
// matrix.

#include <algorithm>
#include <numeric>
#include <sstream>

#include "backends/reference/emulation.h"
#include "base/json_value.h"
#include "checkpoint/dialects/dialect.h"
#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using enum Element;

constexpr int kWidth = 128;

Setting oracle() { return Setting::load("tests/oracles/rounding.json"); }

std::vector<float> recorded_inputs() {
  std::vector<float> values;
  for (const Setting& row : oracle()["inputs"].items()) {
    const auto digits = row.as<std::string>();
    for (int i = 0; i < kWidth; ++i) values.push_back(decode_bf16(std::stoi(digits.substr(4 * i, 4), nullptr, 16)));
  }
  return values;
}

// A case's spec goes through the reader of its dialect.
ActivationRounding rounding_of(const Setting& recorded) {
  const Json quark = {
      {"global_quant_config",
       {{"weight", {{"dtype", "int8"}, {"qscheme", "per_tensor"}}}, {"input_tensors", recorded["quark"].json()}}}};
  const Json group = {{"targets", {"Linear"}},
                      {"weights", {{"num_bits", 8}}},
                      {"input_activations", recorded["compressed-tensors"].json()}};
  const auto dialect = recorded["quark"]
                           ? open_quark({quark, "quark"})
                           : open_compressed_tensors({{{"config_groups", {{"only", group}}}}, "compressed-tensors"});
  ActivationRounding rounding = dialect->declared_scheme({"layer"}).activations.value();
  rounding.stored_scale = recorded["scale"].value_or(1.0F);
  rounding.stored_zero = recorded["zero"].value_or(0);
  return rounding;
}

std::vector<float> emulated(const ActivationRounding& rounding, std::vector<float> values) {
  for (size_t row = 0; row < values.size(); row += kWidth)
    reference::round_activations(rounding, {&values[row], kWidth});
  return values;
}

TEST(ProducersLibraries, DecodeEveryCodeAsWeDo) {
  for (const Element element : {kE2M1, kE2M3, kE3M2, kE4M3, kE5M2, kE8M0}) {
    std::istringstream values(oracle()["codes"][to_string(element)].as<std::string>());
    for (int code = 0; code < 1 << bit_width(element); ++code) {
      std::string text;
      values >> text;
      const auto expected = static_cast<float>(std::stod(text));
      const float actual = decode(element, code);
      EXPECT_TRUE(std::isnan(expected) ? std::isnan(actual) : float_bits(actual) == float_bits(expected))
          << to_string(element) << " " << code;
    }
  }
}

TEST(ProducersLibraries, RoundAsTheEmulationDoesBitForBit) {
  const std::vector<Setting> cases = oracle()["cases"].items();
  ASSERT_EQ(cases.size(), 36);
  for (const Setting& recorded : cases) {
    const std::vector<float> rounded = emulated(rounding_of(recorded), recorded_inputs());
    std::istringstream digests(recorded["digests"].as<std::string>());
    for (size_t row = 0; row < rounded.size() / kWidth; ++row) {
      uint32_t digest = 0x811C9DC5;
      for (int i = 0; i < kWidth; ++i) {
        digest = (digest ^ float_bits(rounded[row * kWidth + i] + 0.0F)) * 0x01000193;
        digest ^= digest >> 15;
      }
      uint32_t expected = 0;
      digests >> std::hex >> expected;
      EXPECT_EQ(digest, expected) << (recorded["quark"] ? "quark " : "compressed-tensors ")
                                  << to_string(rounding_of(recorded)) << ", row " << row;
    }
  }
}

// Every bf16 mantissa under every largest value, which takes in all ties, subnormals and clipping; then random rows
// from tiny to huge.
std::vector<float> hard_inputs() {
  std::vector<float> values = recorded_inputs();
  for (int block = 0; block < 128 * 10; ++block) {
    const int top = 0x4080 + block % 128;
    values.push_back(decode_bf16(top));
    for (int i = 1; i < kMxBlock; ++i) {
      const int below = static_cast<int>(random_bits(block, i) % (i % 4 == 0 ? 2600 : 700));
      values.push_back(decode_bf16(((top - below) & (i % 3 == 0 ? ~7 : ~0)) | (i % 2) << 15));
    }
  }
  for (int exponent = -60; exponent <= 60; exponent += 3) {
    for (const float value : random_values(kWidth, exponent, 1)) values.push_back(std::ldexp(value, exponent));
  }
  return values;
}

// CUDA holds a code times its group's scale in bf16, and applies a stored scale to the sum. Neither hides a wrong
// code.
float slack(const Platform& platform, const ActivationRounding& rounding) {
  if (platform.device != Device::kCuda || rounding.group == 0 || is_power_of_two_rule(rounding.rule)) return 0;
  return rounding.has_two_levels() ? 0x1p-22F : 0x1p-8F;
}

// On the FP8 tensor cores a token has one exponent, and values under 2^-13 of its largest become subnormal.
void forgive_faint_values(std::vector<float>& actual, const std::vector<float>& expected) {
  for (size_t row = 0; row < expected.size(); row += kWidth) {
    const float largest = std::accumulate(&expected[row], &expected[row] + kWidth, 0.0F, larger_magnitude);
    for (size_t i = row; i < row + kWidth; ++i) {
      if (std::abs(expected[i]) < 0x1p-13F * largest && std::abs(actual[i] - expected[i]) <= 0x1p-17F * largest)
        actual[i] = expected[i];
    }
  }
}

std::vector<float> in_batches(const Rig& rig, Linear& linear, const std::vector<float>& input, int batch) {
  const int rows = static_cast<int>(input.size()) / kWidth;
  const Matrix inputs = rig.matrix(rig->activation_type(), kWidth, input);
  const Matrix output = rig.poisoned(kF32, rows, kWidth);
  const auto from_row = [](Matrix matrix, int row) {
    matrix.data = static_cast<char*>(matrix.data) + size_t{1} * row * matrix.stride * bit_width(matrix.type) / 8;
    return matrix;
  };
  for (int row = 0; row < rows; row += batch) linear.apply(from_row(inputs, row), from_row(output, row), batch);
  return rig.read(output, rows);
}

class ActivationRoundingKernels : public DeviceTest {};

TEST_P(ActivationRoundingKernels, GiveTheEmulationsValuesBitForBit) {
  std::vector<ActivationRounding> roundings = {{kE2M1, ScaleRule::kRceil},
                                               {kE4M3, ScaleRule::kRceil},
                                               {kE4M3, ScaleRule::kRceil, 128},
                                               {kInt4, ScaleRule::kMinMax, 32},
                                               {kE2M1, ScaleRule::kTwoLevel, kNvBlock, 0.003F, 0, 0x1p-9F}};
  for (const Setting& recorded : oracle()["cases"].items()) roundings.push_back(rounding_of(recorded));
  const std::vector<float> input = hard_inputs();
  const int rows = static_cast<int>(input.size()) / kWidth;
  for (const ActivationRounding& rounding : roundings) {
    const std::vector<float> expected = emulated(rounding, input);
    const LinearLayer layer = identity_before({{{{}, rounding}, 0, kWidth}});
    for (const Platform& platform : platforms_) {
      const auto same = [most = slack(platform, rounding)](float a, float b) {
        return std::abs(a - b) <= most * std::abs(b);
      };
      for (const std::string& kernel : accepting(kernel_table().linear, platform, layer.problem, {})) {
        const Rig rig(platform, {});
        const auto linear = rig.load(kernel, layer);
        for (const int batch : {rows, 1}) {
          std::vector<float> actual = in_batches(rig, *linear, input, batch);
          if (kernel == "cuda_wgmma" && batch > 1 && is_power_of_two_rule(rounding.rule))
            forgive_faint_values(actual, expected);
          const size_t at = std::ranges::mismatch(actual, expected, same).in1 - actual.begin();
          EXPECT_EQ(at, actual.size()) << kernel << ", " << batch << " rows, " << to_string(rounding) << ": "
                                       << input[at] << " became " << actual[at] << ", not " << expected[at];
        }
      }
    }
  }
}

NYBBLE_TEST_ON_DEVICES(ActivationRoundingKernels);

}  // namespace
}  // namespace nybble::test
