#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "backends/reference/emulation.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble::reference {

double dot(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(), std::multiplies<double>());
}

void normalize(const RmsNorm& norm, std::span<float> values) {
  const double inverse = inverse_rms(values, norm.epsilon);
  for (size_t i = 0; i < values.size(); ++i) values[i] = values[i] * inverse * norm.weight[i];
}

void transform_inputs(const InputTransform& transform, std::span<float> values) {
  for (size_t i = 0; i < transform.prescale.size(); ++i) values[i] *= transform.prescale[i];
  if (transform.rotation) {
    const std::vector<float> before(values.begin(), values.end());
    const size_t size = transform.rotation->size();
    for (size_t j = 0; j < values.size(); ++j) {
      double sum = 0;
      for (size_t i = 0; i < size; ++i)
        sum += double{before[j / size * size + i]} * transform.rotation->at(i, j % size);
      values[j] = sum;
    }
  }
  const std::vector<float> unordered(values.begin(), values.end());
  for (size_t j = 0; j < transform.order.size(); ++j) values[j] = unordered[transform.order[j]];
}

void round_activations(const ActivationRounding& rounding, std::span<float> values) {
  const size_t width = rounding.group == 0 ? values.size() : rounding.group;
  for (size_t first = 0; first < values.size(); first += width) {
    const std::span<float> group = values.subspan(first, std::min(width, values.size() - first));
    Extent extent;
    for (const float value : group) extent.add(value);
    const GroupScale scale = rounding.scale(extent);
    for (float& value : group) value = rounding.quantize(value, scale) * scale.step;
  }
}

void rotate(const Rope& rope, const RopePosition& position, std::span<float> head) {
  const size_t half = rope.frequencies.size();
  for (size_t i = 0; i < half; ++i) {
    const double angle = static_cast<float>(position[rope.axis_of(i)]) * rope.frequencies[i];
    const double first = head[i];
    const double second = head[i + half];
    head[i] = (first * std::cos(angle) - second * std::sin(angle)) * rope.factor;
    head[i + half] = (second * std::cos(angle) + first * std::sin(angle)) * rope.factor;
  }
}

}  // namespace nybble::reference
