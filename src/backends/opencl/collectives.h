#pragma once

// The all-reduce and the all-gather of OpenCL's ranks, for backend.cpp. OpenCL has no memory that the devices of two
// processes share, so both pass through pinned memory on the host.

#include "backends/opencl/queue.h"
#include "base/function_ref.h"
#include "ops/ranks.h"

namespace nybble::opencl {

// Rows go in batches, which take turns at two stages: the device copies one batch while the host works on another.
// Neither call waits for its last copy, so the kernels that follow are queued meanwhile.
class Collectives {
 public:
  Collectives(Queue& queue, RankGroup& ranks) : queue_(queue), ranks_(ranks) {}

  // For rows of so many columns.
  void reserve(int columns);

  void all_reduce(const Matrix& matrix, int rows);
  void all_gather(const Matrix& matrix, int rows);

 private:
  // A batch on the host has `planes` times as many rows. `meet` gets it once this rank's plane is there, and the
  // batch's rows. It starts the copies back.
  void in_batches(const Matrix& own, int rows, int planes, FunctionRef<void(const Matrix&, Range)> meet);

  Queue& queue_;
  RankGroup& ranks_;
  std::span<float> stages_;
};

}  // namespace nybble::opencl
