#pragma once

// What a linear layer's inputs were like during calibration: their second moments, which say how much an error in the
// weights changes the outputs. calibrate.cpp measures them, and fit.cpp rounds by them.

#include <span>

#include "base/host_buffer.h"
#include "base/thread_pool.h"
#include "ops/dense_algebra.h"

namespace nybble {

// What does the work of calibration. No result depends on the count of threads.
struct Workers {
  ThreadPool& pool;
  DenseAlgebra& algebra;
};

// Zeros at first. One can take a gigabyte, whose pages are then touched by the threads that fill them.
class SquareMatrix {
 public:
  explicit SquareMatrix(int size)
      : size_(size),
        values_(sizeof(float) * size * size, size < 1024 ? HostBuffer::Pages::kSmall : HostBuffer::Pages::kHuge) {}

  int size() const { return size_; }
  float* data() const { return values_.as<float>(); }
  float& at(size_t row, size_t column) const { return data()[row * size_ + column]; }
  std::span<float> row(size_t index) const { return {&at(index, 0), static_cast<size_t>(size_)}; }

 private:
  int size_;
  HostBuffer values_;
};

// One input of a layer. It counts by the square of its weight, which for an expert includes the router's.
struct InputRow {
  const float* values;
  float weight = 1;
};

// The mean of x x^T.
class Moments : public SquareMatrix {
 public:
  using SquareMatrix::SquareMatrix;

  static Moments of(std::span<const InputRow> rows, int size, const Workers& workers);

  bool is_empty() const { return samples_ == 0; }
  bool is_finite() const;

  // Fills in for an expert that few tokens chose, with what all tokens were like.
  void lean_on(const Moments& all);
  // Makes the matrix positive definite, and trusts correlations less the fewer samples showed them.
  void damp();
  // Counts the weights' own squared error too, as `share` of the whole: a tied head is also looked up.
  void weigh_weights(float share);
  // Those of inputs that are divided by `scales`, and then rotated in Hadamard blocks unless `rotation` is 0.
  Moments transformed(std::span<const float> scales, int rotation, ThreadPool& pool) const;

 private:
  double samples_ = 0;  // so many rows of equal weight would tell as much
};

}  // namespace nybble
