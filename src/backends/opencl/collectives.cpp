#include "backends/opencl/collectives.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace nybble::opencl {
namespace {

Matrix from_row(const Matrix& matrix, int row) {
  return {matrix.row<float>(row), matrix.type, matrix.columns, matrix.stride};
}

std::span<float> plane_of(const Matrix& batch, int rows, int plane) {
  return {batch.row<float>(plane * rows), size_t{1} * rows * batch.columns};
}

}  // namespace

// Pinned memory is never given back, so it grows by doubling.
void Collectives::reserve(int columns) {
  constexpr size_t kLeastStageFloats = size_t{1} << 19;
  const size_t floats = 2 * std::bit_ceil(std::max(kLeastStageFloats, size_t{1} * columns * ranks_.rank().count));
  if (floats > stages_.size())
    stages_ = {reinterpret_cast<float*>(queue_.allocate_pinned(sizeof(float) * floats).data()), floats};
}

// The queue is in order, so a copy from a stage ends before the next copy to it starts.
void Collectives::in_batches(const Matrix& own, int rows, int planes, FunctionRef<void(const Matrix&, Range)> meet) {
  const size_t stage_floats = stages_.size() / 2;
  const int height = static_cast<int>(stage_floats / own.columns / planes);
  const auto stage_of = [&](int first) {
    return Matrix{&stages_[first / height % 2 * stage_floats], Element::kF32, own.columns, own.columns};
  };
  const auto fetch = [&](int first) -> Owned<cl_event> {
    if (first >= rows) return nullptr;
    queue_.start_read(from_row(own, first),
                      plane_of(stage_of(first), std::min(height, rows - first), ranks_.rank().index % planes));
    return queue_.mark();
  };
  Owned<cl_event> next = fetch(0);
  for (int first = 0; first < rows; first += height) {
    const Owned<cl_event> arrival = std::exchange(next, fetch(first + height));
    wait_for(arrival, "copy a matrix");
    meet(stage_of(first), {first, std::min(rows, first + height)});
  }
}

void Collectives::all_reduce(const Matrix& matrix, int rows) {
  in_batches(matrix, rows, 1, [&](const Matrix& batch, Range part) {
    ranks_.all_reduce(batch, part.size());
    queue_.start_write(from_row(matrix, part.begin), plane_of(batch, part.size(), 0));
  });
}

void Collectives::all_gather(const Matrix& matrix, int rows) {
  const Rank rank = ranks_.rank();
  in_batches(from_row(matrix, rank.index * rows), rows, rank.count, [&](const Matrix& batch, Range part) {
    ranks_.all_gather(batch, part.size());
    for (int other = 0; other < rank.count; ++other) {
      if (other != rank.index)
        queue_.start_write(from_row(matrix, other * rows + part.begin), plane_of(batch, part.size(), other));
    }
  });
}

}  // namespace nybble::opencl
