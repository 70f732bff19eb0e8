#include "formats/quantizer_loops.h"

#include <algorithm>
#include <array>
#include <limits>

// These loops are written for the compiler to vectorise. Every version adds in the same order, so the codes do not
// depend on the processor.
#if defined(__x86_64__) && !defined(__clang__)
#define NYBBLE_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define NYBBLE_VECTORISED
#endif

namespace nybble {
namespace {

constexpr int kLanes = 16;

// Adding the shifter rounds to an integer, ties to even.
float nearest_code(float scaled, float zero, float top_code) {
  constexpr float kShifter = 0x1.8p23F;
  const float code = (scaled + kShifter) - kShifter + zero;
  return code > top_code ? top_code : (code > 0 ? code : 0);
}

float top_code_of(Element element) { return 2 * middle_code(element) - 1; }

template <typename Round>
float sum_squared_errors(std::span<const float> values, float step, Round round) {
  const float inverse = 1 / step;
  std::array<float, kLanes> sums{};
  const auto add = [&](size_t first, size_t lane) {
    const float scaled = values[first + lane] * inverse;
    const float error = round(scaled) - scaled;
    sums[lane] += error * error;
  };
  size_t first = 0;
  for (; first + kLanes <= values.size(); first += kLanes) {
#pragma GCC unroll 1
    for (size_t lane = 0; lane < kLanes; ++lane) add(first, lane);
  }
  for (size_t lane = 0; first + lane < values.size(); ++lane) add(first, lane);
  std::array<float, 4> quarters{};
  for (int i = 0; i < 4; ++i) quarters[i] = (sums[i] + sums[i + 4]) + (sums[i + 8] + sums[i + 12]);
  return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

// Keeps the best candidate. The first one stays unless another beats it, as none does for values that are not finite.
class Search {
 public:
  Search(const WeightFormat& format, float outer_scale, std::span<const float> values)
      : format_(format), outer_scale_(outer_scale), values_(values) {}

  // `low` is the value that code 0 should stand for, if there are zero points.
  void offer(float stored, float low = 0) {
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

  const GroupScale& best() const { return best_; }

 private:
  const WeightFormat& format_;
  float outer_scale_;
  std::span<const float> values_;
  double least_ = -1;
  GroupScale best_;
};

float storable(Element type, float scale) {
  return std::max(decode(type, encode(type, scale)), std::numeric_limits<float>::min());
}

// By bit patterns, whose maxima vectorise: as unsigned numbers the most negative value is the largest.
Extent extent_of(std::span<const float> values) {
  int32_t highest = 0;
  uint32_t lowest = 0x80000000;
  for (const float value : values) {
    highest = std::max(highest, static_cast<int32_t>(float_bits(value)));
    lowest = std::max(lowest, float_bits(value));
  }
  return {larger_magnitude(bits_float(highest), bits_float(lowest)), bits_float(lowest), bits_float(highest)};
}

}  // namespace

NYBBLE_VECTORISED GroupScale choose_scale(const WeightFormat& format, float outer_scale,
                                          std::span<const float> values) {
  const Extent extent = extent_of(values);
  if (!std::isfinite(extent.largest)) return {NAN, 0, NAN};
  Search search(format, outer_scale, values);
  const Minifloat codec = minifloat(format.element);
  if (format.is_mx()) {
    // A scale above the first that clips nothing only has fewer levels, and one two below it clips too much.
    const int byte = std::max<int>(2, mx_scale_byte(extent.largest, codec, ScaleRule::kRceil));
    for (const int lower : {0, 1}) search.offer(decode_e8m0(byte - lower));
  } else if (format.has_outer_scale()) {
    // The nearest, one that clips a little, and one that puts the largest value near 4, not 6.
    const Minifloat scales = minifloat(format.scale);
    const auto nearest = static_cast<int>(scales.encode(extent.largest / (codec.max * outer_scale)));
    for (const int offset : {0, -1, 5}) search.offer(scales.decode(std::clamp(nearest + offset, 1, 0x7E)));
  } else if (format.zero_points) {
    for (const float share : {1.0F, 0.96F, 0.92F, 0.88F, 0.84F}) {
      search.offer(storable(format.scale, share * (extent.high - extent.low) / top_code_of(format.element)),
                   share * extent.low);
    }
  } else {
    const bool integer = is_integer(format.element);
    const float step = extent.largest / (integer ? middle_code(format.element) - 1 : codec.max);
    // Integers gain from clipping. Floats gain from moving the largest values onto their levels.
    for (const int i : {0, 1, 2}) search.offer(storable(format.scale, step * (1 + i * (integer ? -0.03F : 0.04F))));
  }
  return search.best();
}

NYBBLE_VECTORISED void encode_group(Element element, const GroupScale& scale, std::span<const float> values,
                                    uint8_t* __restrict codes) {
  const float inverse = 1 / scale.step;
  if (is_integer(element)) {
    const float top = top_code_of(element);
    const float zero = scale.zero;
#pragma omp simd simdlen(kLanes)
    for (size_t i = 0; i < values.size(); ++i)
      codes[i] = static_cast<int>(nearest_code(values[i] * inverse, zero, top));
  } else {
    const Minifloat codec = minifloat(element);
#pragma omp simd simdlen(kLanes)
    for (size_t i = 0; i < values.size(); ++i) codes[i] = codec.encode(values[i] * inverse);
  }
}

NYBBLE_VECTORISED void rotate_weights(int size, std::span<float> values) {
  const auto factor = static_cast<float>(1 / std::sqrt(size));
  const auto butterflies = [&](auto distance) {
    for (size_t first = 0; first < values.size(); first += 2 * distance) {
      float* __restrict low = &values[first];
      float* __restrict high = &values[first + distance];
      for (size_t i = 0; i < distance; ++i) {
        const float sum = low[i] + high[i];
        high[i] = low[i] - high[i];
        low[i] = sum;
      }
    }
  };
  // Short distances vectorise only as constants.
  [&]<size_t... kDistance>(std::index_sequence<kDistance...>) {
    ((kDistance < size ? butterflies(std::integral_constant<size_t, kDistance>()) : void()), ...);
  }(std::index_sequence<1, 2, 4, 8, 16>());
  for (size_t distance = 32; distance < size; distance *= 2) butterflies(distance);
  for (float& value : values) value *= factor;
}

}  // namespace nybble
