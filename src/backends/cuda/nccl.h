#pragma once

// All-reduce and all-gather between the GPUs of tensor-parallel ranks, over NCCL. backend.cpp uses it. NCCL is opened
// at run time, so a machine without it can still run one rank.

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
  // Aborts any collective that still waits. CUDA graphs that captured one must be gone by then.
  ~Communicator();

  void all_reduce(const Queue& queue, const Matrix& matrix, int rows);
  void all_gather(const Queue& queue, const Matrix& matrix, int rows);
  // Waits for the event, and fails if a rank has died, since it would then never come.
  void wait_for(cudaEvent_t event) const;

 private:
  RankGroup& ranks_;
  DeviceBuffer terms_;  // of all ranks, where they are added in order
  void* handle_ = nullptr;
};

}  // namespace nybble::cuda
