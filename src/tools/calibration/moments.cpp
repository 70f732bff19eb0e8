#include "tools/calibration/moments.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/integers.h"
#include "formats/quantizer_loops.h"

namespace nybble {
namespace {

// Calls `visit` with each entry above the diagonal and its mirror image, in tiles that stay in the cache.
template <typename Visit>
void for_each_mirrored(const SquareMatrix& matrix, ThreadPool& pool, Visit visit) {
  constexpr int kSide = 32;
  pool.run(ceil_div(matrix.size(), kSide), [&](int band, int) {
    const int top = band * kSide;
    for (int column = top; column < matrix.size(); ++column) {
      for (int row = top; row < std::min(top + kSide, column); ++row)
        visit(matrix.at(row, column), matrix.at(column, row));
    }
  });
}

}  // namespace

Moments Moments::of(std::span<const InputRow> rows, int size, const Workers& workers) {
  Moments moments(size);
  double sum = 0;
  double squares = 0;
  for (const InputRow& row : rows) {
    sum += std::abs(row.weight);
    squares += std::pow(row.weight, 2);
  }
  if (squares == 0) return moments;
  moments.samples_ = sum * sum / squares;
  const auto write = [&](Range wanted, float* batch) {
    workers.pool.run(wanted.size(), [&](int index, int) {
      const InputRow& row = rows[wanted.begin + index];
      const auto factor = static_cast<float>(row.weight / std::sqrt(squares));
      std::transform(row.values, row.values + size, batch + size_t{1} * index * size,
                     [=](float value) { return value * factor; });
    });
  };
  workers.algebra.gram(static_cast<int>(rows.size()), write, moments.data(), size);
  for_each_mirrored(moments, workers.pool, [](float upper, float& lower) { lower = upper; });
  return moments;
}

bool Moments::is_finite() const {
  for (int i = 0; i < size(); ++i) {
    if (!std::isfinite(at(i, i))) return false;
  }
  return true;
}

void Moments::lean_on(const Moments& all) {
  const double borrowed = std::min<double>(size(), all.samples_);
  if (borrowed == 0) return;
  const auto share = static_cast<float>(borrowed / (borrowed + samples_));
  for (size_t i = 0; i < size_t{1} * size() * size(); ++i) data()[i] += share * (all.data()[i] - data()[i]);
  samples_ += borrowed;
}

// A few inputs can be thousands of times larger than the rest, so damping by the mean would drown all others.
void Moments::damp() {
  std::vector<float> diagonal(size());
  for (int i = 0; i < size(); ++i) diagonal[i] = at(i, i);
  std::ranges::nth_element(diagonal, diagonal.begin() + size() / 2);
  const float largest = std::ranges::max(diagonal);
  const float typical = largest < 1e-20F ? 1 : std::max(diagonal[size() / 2], 1e-8F * largest);
  const auto doubt = static_cast<float>(0.01 + 2.0 * size() / std::max(samples_, 1.0));
  for (int i = 0; i < size(); ++i) at(i, i) += doubt * (std::min(at(i, i), 10 * typical) + typical) + 0.002F * at(i, i);
}

void Moments::weigh_weights(float share) {
  double trace = 0;
  for (int i = 0; i < size(); ++i) trace += at(i, i);
  for (int i = 0; i < size(); ++i) at(i, i) += static_cast<float>(share / (1 - share) * trace / size());
}

Moments Moments::transformed(std::span<const float> scales, int rotation, ThreadPool& pool) const {
  Moments result(size());
  pool.run(size(), [&](int index, int) {
    const std::span<float> own = result.row(index);
    for (int column = 0; column < size(); ++column) own[column] = at(index, column) / (scales[index] * scales[column]);
    if (rotation != 0) rotate_weights(rotation, own);
  });
  if (rotation == 0) return result;
  for_each_mirrored(result, pool, [](float& upper, float& lower) { std::swap(upper, lower); });
  pool.run(size(), [&](int index, int) { rotate_weights(rotation, result.row(index)); });
  return result;
}

}  // namespace nybble
