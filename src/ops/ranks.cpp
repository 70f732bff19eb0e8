#include "ops/ranks.h"

#include <algorithm>
#include <cstring>

namespace nybble {

Range Rank::share(int size, int unit) const {
  const int64_t units = ceil_div(int64_t{size}, unit);
  const auto start_of = [&](int64_t rank) {
    return static_cast<int>(std::min<int64_t>(size, unit * (rank * (units / count) + std::min(rank, units % count))));
  };
  return {start_of(index), start_of(index + 1)};
}

void RankGroup::check() const {
  if (const std::exception_ptr failure = loss()) std::rethrow_exception(failure);
}

void RankGroup::spread(std::span<std::byte> bytes) {
  for (size_t first = 0; first < bytes.size(); first += kBoxBytes) {
    const size_t size = std::min(kBoxBytes, bytes.size() - first);
    if (rank_.leads()) std::memcpy(outbox(), &bytes[first], size);
    std::memcpy(&bytes[first], exchange(size).first, size);
  }
}

void RankGroup::broadcast(std::string& message) {
  uint64_t size = message.size();
  spread(std::as_writable_bytes(std::span(&size, 1)));
  message.resize(size);
  spread(std::as_writable_bytes(std::span(message)));
}

void RankGroup::all_reduce(const Matrix& matrix, int rows) {
  constexpr size_t kBoxValues = kBoxBytes / sizeof(float);
  const size_t all = size_t{1} * rows * matrix.stride;
  for (size_t first = 0; first < all; first += kBoxValues) {
    const size_t count = std::min(kBoxValues, all - first);
    float* sums = matrix.row<float>(0) + first;
    std::memcpy(outbox(), sums, sizeof(float) * count);
    const Boxes boxes = exchange(sizeof(float) * count);
    std::memcpy(sums, boxes.first, sizeof(float) * count);
    for (int other = 1; other < rank_.count; ++other) {
      const auto* terms = reinterpret_cast<const float*>(boxes.first + other * boxes.stride);
      for (size_t i = 0; i < count; ++i) sums[i] += terms[i];
    }
  }
}

void RankGroup::all_gather(const Matrix& matrix, int rows) {
  const size_t all = sizeof(float) * rows * matrix.stride;
  auto* planes = static_cast<std::byte*>(matrix.data);
  for (size_t first = 0; first < all; first += kBoxBytes) {
    const size_t bytes = std::min(kBoxBytes, all - first);
    std::memcpy(outbox(), planes + rank_.index * all + first, bytes);
    const Boxes boxes = exchange(bytes);
    for (int other = 0; other < rank_.count; ++other)
      std::memcpy(planes + other * all + first, boxes.first + other * boxes.stride, bytes);
  }
}

}  // namespace nybble
