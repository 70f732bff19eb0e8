#pragma once

// The memory that the CPU's kernels share: the arena for repacked weights, scratch for each worker, and the RoPE
// factors of a step. The back end owns one, and kernels reserve their part as they load.

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "base/host_buffer.h"
#include "ops/attention.h"
#include "ops/step.h"

namespace nybble::cpu {

// The factors of RoPE for the rows of a step. Layers with equal RoPE share them, so only the first computes them.
class RopeTable {
 public:
  RopeTable(Rope rope, int rows);

  const Rope& rope() const { return rope_; }
  // The cosines and then the sines, times Rope::factor. Threads may ask for different rows at once.
  const float* factors(int row, const RopePosition& position);

 private:
  Rope rope_;
  std::vector<RopePosition> positions_;
  HostBuffer factors_;
};

// Consecutive rows of one sequence, whose queries share each read of the cache.
struct QueryTile {
  const SequenceSpan* span = nullptr;
  int first_row = 0;
  int first_position = 0;
  int rows = 0;
};

// The memory that all layers of a back end share. Layers run one at a time, and none keeps anything in the scratch.
class Workspace {
 public:
  Workspace(int workers, const StepLimits& limits);

  // Zeroed memory on huge pages. Layers lie back to back, so that none is rounded up to a page of its own.
  std::shared_ptr<uint8_t> allocate_weights(size_t bytes);

  // Called at load. It may move the scratch.
  void reserve(size_t shared_bytes, size_t worker_bytes);
  // Both are aligned for any vector.
  template <typename T>
  T* shared() const {
    return shared_.as<T>();
  }
  float* of_worker(int worker) const { return workers_[worker].as<float>(); }

  RopeTable& rope_table(const Rope& rope);
  // Has room for a tile a row.
  std::vector<QueryTile>& query_tiles() { return query_tiles_; }

 private:
  int rows_;
  std::shared_ptr<HostBuffer> arena_;
  size_t arena_used_ = 0;
  HostBuffer shared_;
  std::vector<HostBuffer> workers_;
  std::deque<RopeTable> rope_tables_;
  std::vector<QueryTile> query_tiles_;
};

}  // namespace nybble::cpu
