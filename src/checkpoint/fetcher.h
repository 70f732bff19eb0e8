#pragma once

// Pages in the parts of a mapped tensor that are about to be read, so that a disk error is an Error and not a SIGBUS.
// The weight sources of stored_weights.h call it before each panel.

#include <atomic>

#include "checkpoint/safetensors.h"

namespace nybble {

// A range out of the `all` outputs or inputs along one axis of a tensor, however they are packed.
struct Portion {
  Range wanted;
  int all = 1;
};

// Brings in what a read of a 2-D tensor will touch, and leaves the shards of other ranks on the disk where pages allow.
class Fetcher {
 public:
  // For a tensor with a stored row for each output, or band of outputs.
  static void fetch_rows(const Tensor& tensor, Portion rows, Portion columns);
  // For one with the inputs on its first axis. Every panel touches the same stored rows, so they come whole and once.
  void fetch_inputs(const Tensor& tensor, int stored_rows, Range wanted) const;

 private:
  mutable std::atomic<uint64_t> fetched_ = 0;  // the two ends of the last range
};

}  // namespace nybble
