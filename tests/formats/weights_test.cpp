#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <random>

#include "formats/plain_weights.h"
#include "formats/quantizer.h"
#include "formats/quantizer_loops.h"
#include "formats/random_weights.h"

namespace nybble {
namespace {

using enum Element;

WeightPanel whole(const WeightSource& source) {
  WeightPanel panel;
  source.read_rows({0, source.rows()}, panel);
  return panel;
}

const std::shared_ptr<const WeightSource> kFloats = std::make_shared<RandomWeights>(WeightFormat{kBF16}, 9, 300, 1);

TEST(Quantizer, StaysWithinTheFormatsPrecision) {
  const WeightPanel original = whole(*kFloats);
  // Of uniform values, by the width of a step at the top of each format's range.
  for (const auto& [name, bound] : {std::pair{"int8", 0.005},
                                    {"mxfp8", 0.035},
                                    {"fp8", 0.035},
                                    {"mxfp6", 0.035},
                                    {"nvfp4", 0.11},
                                    {"int4", 0.075},
                                    {"mxfp4", 0.15}}) {
    const QuantizedWeights source(kFloats, quantizer_format(name, 300));
    const WeightPanel quantized = whole(source);
    double error = 0;
    double length = 0;
    for (int i = 0; i < 9 * 300; ++i) {
      error += std::pow(quantized.dequantized(i / 300, i % 300) * source.outer_scale() - original.values[i], 2);
      length += std::pow(original.values[i], 2);
    }
    EXPECT_LT(std::sqrt(error / length), bound) << name;
  }
}

double squared_error(Element element, const GroupScale& scale, const std::vector<float>& values) {
  std::vector<uint8_t> codes(values.size());
  encode_group(element, scale, values, codes.data());
  double error = 0;
  for (size_t i = 0; i < values.size(); ++i)
    error += std::pow((decode(element, codes[i]) - scale.zero) * scale.step - values[i], 2);
  return error;
}

RC_GTEST_PROP(Quantizer, NoMxScaleHasLessErrorThanTheChosenOne, ()) {
  const Element element = *rc::gen::element(kE2M1, kE2M3, kE4M3);
  std::mt19937 generator(*rc::gen::arbitrary<uint32_t>());
  std::student_t_distribution<float> heavy_tailed(4);
  std::vector<float> values(kMxBlock);
  for (float& value : values) value = heavy_tailed(generator);
  const double chosen = squared_error(element, choose_scale(mx_format(element), 1, values), values);
  for (int exponent = -14; exponent < 8; ++exponent)
    RC_ASSERT(chosen <= 1.0001 * squared_error(element, {power_of_two(exponent)}, values));
}

TEST(Quantizer, BeatsTheRangeOfAnInt4Group) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  double searched = 0;
  double spanning = 0;
  std::vector<float> values(128);
  for (int group = 0; group < 100; ++group) {
    for (float& value : values) value = normal(generator);
    const auto [low, high] = std::ranges::minmax(values);
    searched += squared_error(kInt4, choose_scale(quantizer_format("int4", 128), 1, values), values);
    spanning += squared_error(kInt4, {(high - low) / 15, std::round(-15 * low / (high - low))}, values);
  }
  EXPECT_LT(searched, 0.93 * spanning);
}

TEST(RotatedWeights, AreTheWeightsTimesTheMatrix) {
  const auto floats = std::make_shared<RandomWeights>(WeightFormat{kBF16}, 3, 384, 1);
  const WeightPanel original = whole(*floats);
  for (const int size : {2, 16, 128}) {
    WeightPanel part;
    RotatedWeights(floats, size).read({1, 3}, {32, 288}, part);
    const Rotation rotation = Rotation::hadamard(size);
    for (int i = 0; i < 2 * 256; ++i) {
      const int column = 32 + i % 256;
      double expected = 0;
      for (int k = 0; k < size; ++k)
        expected += original.dequantized(1 + i / 256, column / size * size + k) * rotation.at(k, column % size);
      ASSERT_NEAR(part.values[i], expected, 1e-6);
    }
  }
}

TEST(Quantizer, ShrinksInt4GroupsToFitTheInputs) {
  EXPECT_EQ(quantizer_format("int4", 3584).group, 128);
  EXPECT_EQ(quantizer_format("int4", 576).group, 64);
  EXPECT_EQ(quantizer_format("int4", 160).group, 32);
}

TEST(WeightSources, AnyRangeReadsWhatTheWholeDoes) {
  for (const char* name : {"mxfp4", "nvfp4", "int8", "int4"}) {
    const WeightFormat format = quantizer_format(name, 300);
    const QuantizedWeights quantized(kFloats, format);
    const RandomWeights random(format, 9, 300, 2);
    for (const WeightSource* source : std::array<const WeightSource*, 2>{&quantized, &random}) {
      const WeightPanel expected = whole(*source);
      for (const auto& [rows, columns] :
           {std::pair{Range{2, 7}, Range{64, 300}}, {{4, 4}, {0, 32}}, {{0, 9}, {96, 96}}}) {
        WeightPanel part;
        source->read(rows, columns, part);
        ASSERT_EQ(part.codes.size(), rows.size() * columns.size());
        for (int i = 0; i < std::ssize(part.codes); ++i) {
          ASSERT_EQ(part.dequantized(i / part.columns, i % part.columns),
                    expected.dequantized(rows.begin + i / part.columns, columns.begin + i % part.columns));
        }
      }
    }
  }
}

TEST(PlainLayout, HoldsEveryFormatExactlyAtItsPackedSize) {
  for (const WeightFormat format : {WeightFormat{kF32}, WeightFormat{kF16}, mx_format(kE2M1), mx_format(kE3M2),
                                    mx_format(kE4M3), WeightFormat{kInt4, kF16, 20, true}, WeightFormat{kInt8, kF32}}) {
    const WeightPanel panel = whole(RandomWeights(format, 1, 101, 3));
    const PlainLayout layout(format, 101);
    EXPECT_NEAR(layout.row_bytes(), format.packed_bytes(1, 101), 1);
    std::vector<uint8_t> packed(layout.row_bytes(), 0xFF);
    layout.pack(panel, 0, packed.data());
    for (int i = 0; i < 101; ++i)
      ASSERT_EQ(layout.weight(packed.data(), i), panel.dequantized(0, i)) << to_string(format);
  }
}

}  // namespace
}  // namespace nybble
