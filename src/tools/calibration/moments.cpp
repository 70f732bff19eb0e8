#include "tools/calibration/moments.h"

#include <algorithm>
#include <cmath>

#include "base/integers.h"
#include "formats/quantizer_loops.h"
#include "tools/calibration/blas.h"

namespace nybble {
namespace {

// Calls `visit` with each entry above the diagonal and its mirror image, in tiles that stay in the cache.
template <typename Visit>
void for_each_mirrored(Moments& moments, Visit visit) {
  constexpr int kSide = 32;
  for (int top = 0; top < moments.size; top += kSide) {
    for (int column = top; column < moments.size; ++column) {
      for (int row = top; row < std::min(top + kSide, column); ++row)
        visit(moments.at(row, column), moments.at(column, row));
    }
  }
}

}  // namespace

Moments Moments::of(std::span<const InputRow> rows, int size, ThreadPool& pool) {
  constexpr size_t kBatchRows = 2048;
  constexpr int kBandRows = 192;
  Moments moments{size, std::vector<float>(size_t{1} * size * size)};
  double sum = 0;
  double squares = 0;
  for (const InputRow& row : rows) {
    sum += std::abs(row.weight);
    squares += std::pow(row.weight, 2);
  }
  if (squares == 0) return moments;
  moments.samples = sum * sum / squares;
  std::vector<float> batch(std::min(kBatchRows, rows.size()) * size);
  for (size_t first = 0; first < rows.size(); first += kBatchRows) {
    const int count = std::min(kBatchRows, rows.size() - first);
    pool.run(count, [&](int index, int) {
      const InputRow& row = rows[first + index];
      const auto factor = static_cast<float>(row.weight / std::sqrt(squares));
      std::transform(row.values, row.values + size, &batch[size_t{1} * index * size],
                     [=](float value) { return value * factor; });
    });
    pool.run(ceil_div(size, kBandRows), [&](int band, int) {
      const int top = band * kBandRows;
      blas::add_product(std::min(kBandRows, size - top), size - top, count, {&batch[top], size, true},
                        {&batch[top], size}, &moments.at(top, top), size);
    });
  }
  for_each_mirrored(moments, [](float upper, float& lower) { lower = upper; });
  return moments;
}

bool Moments::is_finite() const {
  for (int i = 0; i < size; ++i) {
    if (!std::isfinite(at(i, i))) return false;
  }
  return true;
}

void Moments::lean_on(const Moments& all) {
  const double borrowed = std::min<double>(size, all.samples);
  if (borrowed == 0) return;
  const auto share = static_cast<float>(borrowed / (borrowed + samples));
  for (size_t i = 0; i < values.size(); ++i) values[i] += share * (all.values[i] - values[i]);
  samples += borrowed;
}

// A few inputs can be thousands of times larger than the rest, so damping by the mean would drown all others.
void Moments::damp() {
  std::vector<float> diagonal(size);
  for (int i = 0; i < size; ++i) diagonal[i] = at(i, i);
  std::ranges::nth_element(diagonal, diagonal.begin() + size / 2);
  const float largest = std::ranges::max(diagonal);
  const float typical = largest < 1e-20F ? 1 : std::max(diagonal[size / 2], 1e-8F * largest);
  const auto doubt = static_cast<float>(0.01 + 2.0 * size / std::max(samples, 1.0));
  for (int i = 0; i < size; ++i) at(i, i) += doubt * (std::min(at(i, i), 10 * typical) + typical) + 0.002F * at(i, i);
}

Moments Moments::transformed(std::span<const float> scales, int rotation) const {
  Moments result = *this;
  for (int row = 0; row < size; ++row) {
    for (int column = 0; column < size; ++column) result.at(row, column) /= scales[row] * scales[column];
  }
  if (rotation == 0) return result;
  rotate_weights(rotation, result.values);
  for_each_mirrored(result, [](float& upper, float& lower) { std::swap(upper, lower); });
  rotate_weights(rotation, result.values);
  return result;
}

}  // namespace nybble
