#include <gtest/gtest.h>

#include "formats/plain_weights.h"
#include "formats/quantizer.h"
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
  for (const auto& [name, bound] : {std::pair{"int8", 0.005}, {"mxfp8", 0.035}, {"int4", 0.075}, {"mxfp4", 0.15}}) {
    const WeightPanel quantized = whole(QuantizedWeights(kFloats, quantizer_format(name, 300)));
    double error = 0;
    double length = 0;
    for (int i = 0; i < 9 * 300; ++i) {
      error += std::pow(quantized.dequantized(i / 300, i % 300) - original.values[i], 2);
      length += std::pow(original.values[i], 2);
    }
    EXPECT_LT(std::sqrt(error / length), bound) << name;
  }
}

TEST(Quantizer, ShrinksInt4GroupsToFitTheInputs) {
  EXPECT_EQ(quantizer_format("int4", 3584).group, 128);
  EXPECT_EQ(quantizer_format("int4", 576).group, 64);
  EXPECT_EQ(quantizer_format("int4", 160).group, 32);
}

TEST(WeightSources, AnyRangeReadsWhatTheWholeDoes) {
  for (const char* name : {"mxfp4", "int8", "int4"}) {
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
