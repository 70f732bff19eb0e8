#include "formats/quantizer_loops.h"

#include <utility>

#include "formats/scale_search.h"

// These loops are written for the compiler to vectorise.
#if defined(__x86_64__) && !defined(__clang__)
#define NYBBLE_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define NYBBLE_VECTORISED
#endif

namespace nybble {

using scale_search::kLanes;

NYBBLE_VECTORISED GroupScale choose_scale(const WeightFormat& format, float outer_scale,
                                          std::span<const float> values) {
  return scale_search::choose(format, outer_scale, values);
}

NYBBLE_VECTORISED void encode_group(Element element, const GroupScale& scale, std::span<const float> values,
                                    uint8_t* __restrict codes) {
  const float inverse = 1 / scale.step;
  if (is_integer(element)) {
    const float top = scale_search::top_code_of(element);
    const float zero = scale.zero;
#pragma omp simd simdlen(kLanes)
    for (size_t i = 0; i < values.size(); ++i)
      codes[i] = static_cast<int>(scale_search::nearest_code(values[i] * inverse, zero, top));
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
