#include "models/block.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/error.h"

namespace nybble {

void Workspace::reserve(Use use, int columns, int rows_a_token) {
  const int64_t values = int64_t{rows_a_token} * round_up(columns, kRowAlignment);
  if (values > std::numeric_limits<int>::max() / 16) fail("a layer with {} activations a token is too wide", values);
  values_a_token_[use] = std::max<int>(values_a_token_[use], values);
}

uint64_t Workspace::bytes_a_token(Element activation_type) const {
  const uint64_t narrow = std::accumulate(values_a_token_.begin(), values_a_token_.begin() + kWide, uint64_t{0});
  return narrow * bit_width(activation_type) / 8 + sizeof(float) * values_a_token_[kWide];
}

void Workspace::allocate(Backend& backend, int tokens) {
  for (int use = 0; use < kUses; ++use) {
    matrices_[use] =
        backend.allocate(use == kWide ? Element::kF32 : backend.activation_type(), tokens, values_a_token_[use]);
  }
}

Matrix Workspace::matrix(Use use, int columns) const {
  return {matrices_[use].data, matrices_[use].type, columns, round_up(columns, kRowAlignment)};
}

void clear_outside(Backend& backend, const Matrix& matrix, Range own, int rows) {
  backend.clear(matrix.slice({0, own.begin}), rows);
  backend.clear(matrix.slice({own.end, matrix.columns}), rows);
}

}  // namespace nybble
