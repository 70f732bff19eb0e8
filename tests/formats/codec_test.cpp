#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <limits>
#include <vector>

#include "formats/rounding.h"

namespace nybble {
namespace {

using enum Element;
using testing::ElementsAre;

constexpr std::array kMinifloats = {kE2M1, kE2M3, kE3M2, kE4M3, kE5M2, kF16};

// The figures of the OCP Microscaling specification.
TEST(Codecs, HaveTheSpecifiedRanges) {
  const auto range = [](Element element, uint32_t largest_code) {
    return std::vector{decode(element, 1), decode(element, 1U << minifloat(element).mantissa_bits),
                       decode(element, largest_code)};
  };
  EXPECT_THAT(range(kE2M1, 7), ElementsAre(0.5, 1, 6));
  EXPECT_THAT(range(kE2M3, 31), ElementsAre(0.125, 1, 7.5));
  EXPECT_THAT(range(kE3M2, 31), ElementsAre(0.0625, 0.25, 28));
  EXPECT_THAT(range(kE4M3, 0x7E), ElementsAre(0x1p-9, 0x1p-6, 448));
  EXPECT_THAT(range(kE5M2, 0x7B), ElementsAre(0x1p-16, 0x1p-14, 57344));
  EXPECT_THAT(range(kF16, 0x7BFF), ElementsAre(0x1p-24, 0x1p-14, 65504));
  EXPECT_TRUE(std::isnan(decode(kE4M3, 0x7F)) && std::isnan(decode(kE5M2, 0x7D)) && std::isnan(decode(kE8M0, 255)));
  EXPECT_EQ(decode(kE5M2, 0xFC), -std::numeric_limits<float>::infinity());
  EXPECT_EQ(decode(kE8M0, 0), 0x1p-127F);
  EXPECT_EQ(decode(kE8M0, 127), 1);
}

TEST(Codecs, EveryFiniteCodeSurvivesARoundTrip) {
  for (const Element element : {kE2M1, kE2M3, kE3M2, kE4M3, kE5M2, kF16, kBF16, kE8M0}) {
    for (uint32_t code = 0; code < 1U << bit_width(element); ++code) {
      const float value = decode(element, code);
      ASSERT_TRUE(!std::isfinite(value) || encode(element, value) == code) << code;
    }
  }
}

TEST(Codecs, TiesGoToTheEvenCodeAndOverflowSaturates) {
  std::vector<float> rounded;
  for (const float tie : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F, -7.0F, 1e30F})
    rounded.push_back(minifloat(kE2M1).round(tie));
  EXPECT_THAT(rounded, ElementsAre(0, 1, 1, 2, 2, 4, 4, -6, 6));
  EXPECT_TRUE(std::isnan(minifloat(kE2M1).round(std::nanf(""))));
}

RC_GTEST_PROP(Codecs, NoCodeIsNearerThanTheChosenOne, ()) {
  const Element element = *rc::gen::elementOf(kMinifloats);
  const float value = std::ldexp(*rc::gen::inRange(-4096, 4096), *rc::gen::inRange(-30, 8));
  const uint32_t code = encode(element, value);
  RC_ASSERT(decode(element, code) == minifloat(element).round(value));
  for (const uint32_t other : {code - 1, code + 1}) {
    const double distance = std::abs(static_cast<double>(decode(element, other % (1U << bit_width(element)))) - value);
    RC_ASSERT_FALSE(distance < std::abs(static_cast<double>(decode(element, code)) - value));
  }
}

TEST(ScaleRules, GiveThePublishedBytes) {
  const auto bytes = [](ScaleRule rule) {
    std::vector<int> result;
    for (const float largest : {0.0F, 4.0F, 5.0F, 6.0F, 6.5F, 7.0F})
      result.push_back(mx_scale_byte(largest, minifloat(kE2M1), rule));
    return result;
  };
  EXPECT_THAT(bytes(ScaleRule::kFloor), ElementsAre(0, 127, 127, 127, 127, 127));
  EXPECT_THAT(bytes(ScaleRule::kEven), ElementsAre(0, 127, 127, 127, 127, 128));
  EXPECT_THAT(bytes(ScaleRule::kCeil), ElementsAre(0, 127, 128, 128, 128, 128));
  EXPECT_THAT(bytes(ScaleRule::kRceil), ElementsAre(0, 127, 127, 127, 128, 128));
}

}  // namespace
}  // namespace nybble
