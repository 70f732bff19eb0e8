#pragma once

// How the quantizer finds a group's scale, shared by the host and the CUDA kernels. `Values` has size() and [].
// All add in the same order and fuse no product, so the codes do not depend on the processor.

#include <algorithm>
#include <array>
#include <limits>

#include "formats/scheme.h"

namespace nybble::scale_search {

inline constexpr int kLanes = 16;

// Adding the shifter rounds to an integer, ties to even.
NYBBLE_SHARED float nearest_code(float scaled, float zero, float top_code) {
  constexpr float kShifter = 0x1.8p23F;
  const float code = (scaled + kShifter) - kShifter + zero;
  return code > top_code ? top_code : (code > 0 ? code : 0);
}

NYBBLE_SHARED float top_code_of(Element element) { return 2 * middle_code(element) - 1; }

template <typename Values, typename Round>
NYBBLE_SHARED float sum_squared_errors(const Values& values, float step, Round round) {
  const float inverse = 1 / step;
  std::array<float, kLanes> sums{};
  const auto add = [&](size_t first, size_t lane) {
    const float scaled = values[first + lane] * inverse;
    const float error = round(scaled) - scaled;
    sums[lane] += error * error;
  };
  size_t first = 0;
  for (; first + kLanes <= values.size(); first += kLanes) {
#ifndef __CUDACC__
#pragma GCC unroll 1
#endif
    for (size_t lane = 0; lane < kLanes; ++lane) add(first, lane);
  }
  for (size_t lane = 0; first + lane < values.size(); ++lane) add(first, lane);
  std::array<float, 4> quarters{};
  for (int i = 0; i < 4; ++i) quarters[i] = (sums[i] + sums[i + 4]) + (sums[i + 8] + sums[i + 12]);
  return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

// Keeps the best candidate. The first one stays unless another beats it, as none does for values that are not finite.
template <typename Values>
class Search {
 public:
  NYBBLE_SHARED Search(const WeightFormat& format, float outer_scale, const Values& values)
      : format_(format), outer_scale_(outer_scale), values_(values) {}

  // `low` is the value that code 0 should stand for, if there are zero points.
  NYBBLE_SHARED void offer(float stored, float low = 0) {
    GroupScale scale{stored * outer_scale_, 0, stored};
    float error = 0;
    if (is_integer(format_.element)) {
      const float top = top_code_of(format_.element);
      const float zero = format_.zero_points ? nearest_code(-low / scale.step, 0, top) : middle_code(format_.element);
      scale.zero = zero;
      error = sum_squared_errors(values_, scale.step, [=](float x) { return nearest_code(x, zero, top) - zero; });
    } else {
      const Minifloat codec = minifloat(format_.element);
      error = sum_squared_errors(values_, scale.step, [=](float x) { return codec.round(x); });
    }
    const double absolute = static_cast<double>(error) * scale.step * scale.step;
    if (least_ >= 0 && !(absolute < least_)) return;
    least_ = std::isnan(absolute) ? 0 : absolute;
    best_ = scale;
  }

  NYBBLE_SHARED const GroupScale& best() const { return best_; }

 private:
  const WeightFormat& format_;
  float outer_scale_;
  Values values_;
  double least_ = -1;
  GroupScale best_;
};

NYBBLE_SHARED float storable(Element type, float scale) {
  return std::max(decode(type, encode(type, scale)), std::numeric_limits<float>::min());
}

// By bit patterns, whose maxima vectorise: as unsigned numbers the most negative value is the largest.
template <typename Values>
NYBBLE_SHARED Extent extent_of(const Values& values) {
  int32_t highest = 0;
  uint32_t lowest = 0x80000000;
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = values[i];
    highest = std::max(highest, static_cast<int32_t>(float_bits(value)));
    lowest = std::max(lowest, float_bits(value));
  }
  return {larger_magnitude(bits_float(highest), bits_float(lowest)), bits_float(lowest), bits_float(highest)};
}

template <typename Values>
NYBBLE_SHARED GroupScale choose(const WeightFormat& format, float outer_scale, const Values& values) {
  const Extent extent = extent_of(values);
  if (!std::isfinite(extent.largest)) return {NAN, 0, NAN};
  Search<Values> search(format, outer_scale, values);
  const Minifloat codec = minifloat(format.element);
  if (format.scale == Element::kE8M0) {
    // A scale above the first that clips nothing only has fewer levels, and one two below it clips too much.
    const int byte = std::max<int>(2, mx_scale_byte(extent.largest, codec, ScaleRule::kRceil));
    for (int lower = 0; lower < 2; ++lower) search.offer(decode_e8m0(byte - lower));
  } else if (format.scale == Element::kE4M3) {
    // The nearest, one that clips a little, and one that puts the largest value near 4, not 6.
    const Minifloat scales = minifloat(format.scale);
    const auto nearest = static_cast<int>(scales.encode(extent.largest / (codec.max * outer_scale)));
    for (const int offset : std::array{0, -1, 5}) search.offer(scales.decode(std::clamp(nearest + offset, 1, 0x7E)));
  } else if (format.zero_points) {
    for (const float share : std::array{1.0F, 0.96F, 0.92F, 0.88F, 0.84F}) {
      search.offer(storable(format.scale, share * (extent.high - extent.low) / top_code_of(format.element)),
                   share * extent.low);
    }
  } else {
    const bool integer = is_integer(format.element);
    const float step = extent.largest / (integer ? middle_code(format.element) - 1 : codec.max);
    // Integers gain from clipping. Floats gain from moving the largest values onto their levels.
    for (int i = 0; i < 3; ++i) search.offer(storable(format.scale, step * (1 + i * (integer ? -0.03F : 0.04F))));
  }
  return search.best();
}

// For a matrix with this largest magnitude. A power of two is the same whether a file stores it or its reciprocal.
NYBBLE_SHARED float outer_scale_for(float largest) {
  const float wanted = largest / (minifloat(Element::kE2M1).max * minifloat(Element::kE4M3).max);
  const int biased_exponent = static_cast<int>(float_bits(wanted) >> 23 & 0xFF);
  return biased_exponent == 0 || biased_exponent == 0xFF ? 1 : power_of_two(biased_exponent - 126);
}

}  // namespace nybble::scale_search
