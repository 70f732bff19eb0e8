// Every weight code through every kernel, read back with inputs of zeros and ones.

#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using enum Element;

constexpr int kRowCodes = 128;

// Each code stands in every place of a tile. Float scales are powers of two, which keeps every weight exact in bf16.
class EveryCode : public WeightSource {
 public:
  explicit EveryCode(const WeightFormat& format) : WeightSource(format, 272, kRowCodes) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    const WeightFormat& f = format();
    const int codes = 1 << bit_width(f.element);
    panel.reshape(f, rows.size(), columns.size());
    for (int row = 0; row < panel.rows; ++row) {
      for (int i = 0; i < panel.columns; ++i) {
        const int code = (rows.begin + row + 37 * (columns.begin + i) + (rows.begin + row) / 16) % codes;
        panel.codes[panel.index(row, i)] = std::isfinite(decode(f.element, code)) ? code : 0;
      }
      for (int group = 0; group < panel.groups; ++group) {
        const int pick = f.band_of(rows.begin + row) * 11 + group * 5;
        float scale = std::ldexp(f.scale != kE8M0 && pick % 3 == 0 ? -1.0F : 1.0F,
                                 f.is_mx() ? (rows.begin + row) % 120 - 70 + group * 7 : pick % 19 - 12);
        if (f.has_outer_scale()) scale = decode(kE4M3, pick % 127 | (pick % 2) << 7);
        panel.scales[panel.group_index(row, group)] = scale;
        if (f.zero_points) panel.zeros[panel.group_index(row, group)] = pick % codes;
      }
    }
  }
  float outer_scale() const override { return format().has_outer_scale() ? 0.25F : 1; }
};

class DecodingKernels : public DeviceTest {};

TEST_P(DecodingKernels, GiveEveryCodeItsExactValue) {
  const Arithmetic exact{.may_approximate = false};
  std::vector<float> ones(kRowCodes * kRowCodes);
  for (int i = 0; i < kRowCodes; ++i) ones[i * kRowCodes + i] = 1;
  for (const WeightFormat& format : packed_formats()) {
    const auto source = std::make_shared<EveryCode>(format);
    WeightPanel weights;
    source->read_rows({0, source->rows()}, weights);
    // Rounding leaves these inputs as they are, and lets the integer kernel in.
    const LinearLayer layer{{{format, activation_rounding_named("mxfp4")}, source->rows(), kRowCodes}, {{source, {}}}};
    for (const Platform& platform : platforms_) {
      const Rig rig(platform, exact);
      for (const std::string& kernel : accepting(kernel_table().linear, platform, layer.problem, exact)) {
        const auto linear = rig.load(kernel, layer);
        for (const int rows : {1, 2, 8, 16, kRowCodes}) {
          const std::vector<float> actual = apply(rig, *linear, layer, {ones.end() - rows * kRowCodes, ones.end()});
          int wrong = 0;
          for (int i = 0; i < std::ssize(actual); ++i) {
            wrong += actual[i] == weights.dequantized(i % weights.rows, kRowCodes - rows + i / weights.rows) *
                                      source->outer_scale()
                         ? 0
                         : 1;
          }
          EXPECT_EQ(wrong, 0) << kernel << " " << platform.simd << ", " << to_string(format) << ", " << rows << " rows";
        }
      }
    }
  }
}

// One code or scale of row 1 is not finite.
class Damaged : public RandomWeights {
 public:
  Damaged(const WeightFormat& format, bool in_scale) : RandomWeights(format, 3, kRowCodes, 1), in_scale_(in_scale) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    RandomWeights::read(rows, columns, panel);
    if (in_scale_) panel.scales[panel.group_index(2, 0) - 1] = decode_e8m0(255);
    if (!in_scale_) panel.codes[panel.index(1, 40)] = 0xFF;
  }

 private:
  bool in_scale_;
};

TEST_P(DecodingKernels, KeepANonFiniteWeightInItsOwnColumn) {
  for (const WeightFormat& format : packed_formats()) {
    for (const bool in_scale : {true, false}) {
      if (in_scale ? format.shared_rows != 1 : format.element != kE4M3 && format.element != kE5M2) continue;
      const LinearLayer layer{{{format}, 3, kRowCodes}, {{std::make_shared<Damaged>(format, in_scale), {}}}};
      for (const Platform& platform : platforms_) {
        const Rig rig(platform, {});
        for (const std::string& kernel : accepting(kernel_table().linear, platform, layer.problem, {})) {
          const std::vector<float> output = apply(rig, *rig.load(kernel, layer), layer, random_values(kRowCodes, 1));
          for (int i = 0; i < 3; ++i)
            EXPECT_EQ(std::isfinite(output[i]), i != 1) << kernel << ", " << to_string(format);
        }
      }
    }
  }
}

NYBBLE_TEST_ON_DEVICES(DecodingKernels);

}  // namespace
}  // namespace nybble::test
