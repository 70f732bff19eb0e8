#pragma once

#include <array>

#include "ops/backend.h"

namespace nybble {

// Matrices that the blocks use in turn. kWide is fp32, and the others are of the activation type.
class Workspace {
 public:
  enum Use { kProjected, kMixed, kSpare, kJoined, kWide, kUses };

  void reserve(Use use, int columns, int rows_a_token = 1);
  uint64_t bytes_a_token(Element activation_type) const;
  void allocate(Backend& backend, int tokens);
  Matrix matrix(Use use, int columns) const;

 private:
  std::array<int, kUses> values_a_token_ = {1, 1, 1, 1, 1};
  std::array<Matrix, kUses> matrices_;
};

// Readies a rank's own columns to be gathered by Backend::sum_over_ranks().
void clear_outside(Backend& backend, const Matrix& matrix, Range own, int rows);

// Reads the residual stream and adds to it. Of several ranks, each leaves its own term of that sum.
class Block {
 public:
  virtual ~Block() = default;
  virtual void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const = 0;
};

}  // namespace nybble
