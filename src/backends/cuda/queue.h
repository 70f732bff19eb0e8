#pragma once

// Where and how kernels are launched. Every launch under device/ takes one.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

namespace nybble::cuda {

struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  // A kernel may start before the last one ends, and loads what is constant until it must wait for it.
  bool overlaps = false;
  bool batch_invariant = false;
  mutable bool ends_in_gemv = false;  // the last launch was a GEMV, spread over the multiprocessors
  mutable bool leaves_gaps = false;   // but some of them have no block of it
  // The last launch lets the next start only once its own input is complete, so that one may read it at once.
  mutable bool has_old_input = false;
  // For the next launch alone: memory that is to leave the L2 cache first, where its loads cannot say so themselves.
  mutable std::span<const uint8_t> next_reads_once;
};

}  // namespace nybble::cuda
