#include "formats/rotation.h"

#include <bit>
#include <cmath>

#include "base/error.h"

namespace nybble {
namespace {

float sylvester_entry(unsigned row, unsigned column) { return std::popcount(row & column) % 2 == 0 ? 1 : -1; }

// Whether a row of the matrix follows from `leader`, the first row of its band of `size` rows.
bool follows(std::span<const float> row, std::span<const float> leader, int index, int size,
             std::vector<float>& signs) {
  signs.resize(size);
  for (int i = 0; i < size; ++i) signs[i] = sylvester_entry(index % size, i);
  int differing = 0;
  for (size_t first = 0; first < row.size(); first += size) {
    for (int i = 0; i < size; ++i) differing += row[first + i] != leader[first] * signs[i] ? 1 : 0;
  }
  return differing == 0;
}

}  // namespace

Rotation::Rotation(int sylvester, int dense, std::vector<float> matrix)
    : sylvester_(sylvester), dense_(dense), matrix_(std::make_shared<std::vector<float>>(std::move(matrix))) {}

Rotation Rotation::hadamard(int size) {
  if (size < 1 || !std::has_single_bit<unsigned>(size)) fail("a Hadamard rotation of {} is not a power of two", size);
  return {size, 1, {static_cast<float>(1 / std::sqrt(size))}};
}

Rotation Rotation::of_matrix(int size, double factor, FunctionRef<void(int, std::span<float>)> read_row) {
  std::vector<float> row(size);
  std::vector<float> leader;
  std::vector<float> signs;
  // A wrong size nearly always fails in its first two rows, and size 1 cannot fail.
  for (int sylvester = size & -size;; sylvester /= 2) {
    std::vector<float> matrix;
    int index = 0;
    for (; index < size; ++index) {
      read_row(index, row);
      if (index % sylvester == 0) {
        leader = row;
        for (int column = 0; column < size; column += sylvester) matrix.push_back(row[column] * factor);
      }
      if (sylvester > 1 && !follows(row, leader, index, sylvester, signs)) break;
    }
    if (index == size) return {sylvester, size / sylvester, std::move(matrix)};
  }
}

float Rotation::at(int row, int column) const {
  return matrix()[static_cast<size_t>(row / sylvester_) * dense_ + column / sylvester_] *
         sylvester_entry(row % sylvester_, column % sylvester_);
}

Rotation Rotation::with_sylvester_up_to(int most) const {
  if (sylvester_ <= most) return *this;
  std::vector<float> wider;
  for (int row = 0; row < size(); row += most) {
    for (int column = 0; column < size(); column += most) wider.push_back(at(row, column));
  }
  return {most, size() / most, std::move(wider)};
}

bool Rotation::operator==(const Rotation& other) const {
  return sylvester_ == other.sylvester_ && (matrix_ == other.matrix_ || matrix() == other.matrix());
}

}  // namespace nybble
