#pragma once

// What a linear layer's inputs were like during calibration: their second moments, which say how much an error in the
// weights changes the outputs. calibrate.cpp measures them, and fit.cpp rounds by them.

#include <span>
#include <vector>

#include "base/thread_pool.h"

namespace nybble {

// One input of a layer. It counts by the square of its weight, which for an expert includes the router's.
struct InputRow {
  const float* values;
  float weight = 1;
};

struct Moments {
  int size = 0;
  std::vector<float> values;  // [size, size]: the mean of x x^T
  double samples = 0;         // so many rows of equal weight would tell as much

  static Moments of(std::span<const InputRow> rows, int size, ThreadPool& pool);

  float& at(size_t row, size_t column) { return values[row * size + column]; }
  float at(size_t row, size_t column) const { return values[row * size + column]; }
  bool is_finite() const;

  // Fills in for an expert that few tokens chose, with what all tokens were like.
  void lean_on(const Moments& all);
  // Makes the matrix positive definite, and trusts correlations less the fewer samples showed them.
  void damp();
  // Those of inputs that are divided by `scales`, and then rotated in Hadamard blocks unless `rotation` is 0.
  Moments transformed(std::span<const float> scales, int rotation) const;
};

}  // namespace nybble
