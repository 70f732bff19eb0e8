#include "backends/cpu/workspace.h"

#include <algorithm>
#include <cmath>

namespace nybble::cpu {

RopeTable::RopeTable(Rope rope, int rows)
    : rope_(std::move(rope)), positions_(rows, {-1}), factors_(sizeof(float) * rows * 2 * rope_.frequencies.size()) {}

const float* RopeTable::factors(int row, const RopePosition& position) {
  const size_t half = rope_.frequencies.size();
  float* factors = factors_.as<float>() + row * 2 * half;
  if (std::exchange(positions_[row], position) == position) return factors;
  for (size_t i = 0; i < half; ++i) {
    const double angle = static_cast<float>(position[rope_.axis_of(i)]) * rope_.frequencies[i];
    factors[i] = std::cos(angle) * rope_.factor;
    factors[half + i] = std::sin(angle) * rope_.factor;
  }
  return factors;
}

Workspace::Workspace(int workers, const StepLimits& limits) : rows_(limits.rows), workers_(workers) {
  query_tiles_.reserve(limits.rows);
}

std::shared_ptr<uint8_t> Workspace::allocate_weights(size_t bytes) {
  // The untouched end of an arena costs only address space.
  constexpr size_t kArenaBytes = size_t{256} << 20;
  constexpr size_t kCacheLine = 64;
  if (!arena_ || arena_used_ + bytes > arena_->size()) {
    arena_ = std::make_shared<HostBuffer>(std::max(bytes, kArenaBytes), HostBuffer::Pages::kHuge);
    arena_used_ = 0;
  }
  return {arena_, arena_->as<uint8_t>() + std::exchange(arena_used_, round_up(arena_used_ + bytes, kCacheLine))};
}

void Workspace::reserve(size_t shared_bytes, size_t worker_bytes) {
  if (shared_.size() < shared_bytes) shared_ = HostBuffer(shared_bytes, HostBuffer::Pages::kHuge);
  for (HostBuffer& scratch : workers_) {
    if (scratch.size() < worker_bytes) scratch = HostBuffer(worker_bytes);
  }
}

RopeTable& Workspace::rope_table(const Rope& rope) {
  const auto table = std::ranges::find(rope_tables_, rope, &RopeTable::rope);
  return table != rope_tables_.end() ? *table : rope_tables_.emplace_back(rope, rows_);
}

}  // namespace nybble::cpu
