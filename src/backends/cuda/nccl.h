#pragma once

#include "backends/cuda/launches.h"
#include "backends/cuda/runtime.h"
#include "ops/ranks.h"

namespace nybble::cuda {

// Collectives over the GPUs of a group. NCCL is loaded when the first one is made.
class Communicator {
 public:
  // All ranks make theirs together. `devices` is the number of GPUs in this machine.
  Communicator(RankGroup& ranks, int devices, const Queue& queue);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  // Ends any sum that still waits. No graph may hold one any more.
  ~Communicator();

  void all_reduce(const Queue& queue, const Matrix& matrix, int rows);
  void all_gather(const Queue& queue, const Matrix& matrix, int rows);
  // Fails where the event would never come, since a rank is gone.
  void wait_for(cudaEvent_t event) const;

 private:
  RankGroup& ranks_;
  DeviceBuffer terms_;  // of all ranks, where they are added in order
  void* handle_ = nullptr;
};

}  // namespace nybble::cuda
