#pragma once

// Copies a step's description (tokens, sequences, page tables, sampling settings) to the GPU through pinned memory.
// backend.cpp calls it before each step's kernels.

#include <array>

#include "backends/cuda/context.h"
#include "backends/cuda/delta_chunks.h"
#include "backends/cuda/sampling_launches.h"

namespace nybble::cuda {

// Sends steps to the device, each in one copy. The addresses depend only on a step's counts of rows, sequences and
// outputs, and on whether it has RoPE positions, so that a graph can be replayed on the next step of the same counts.
class StepUpload {
 public:
  explicit StepUpload(const StepLimits& limits);

  // Makes it the context's running step. The step before the last must have finished. Its tokens are to go to
  // `delivered`, which is pinned.
  void send(const Step& step, int32_t* delivered, Context& context);

  // Of the step that was sent last.
  int32_t* const* delivery() const { return delivery_; }
  const DraftChecks& checks() const { return checks_; }

 private:
  int drafts_;
  DeviceBuffer device_;
  std::array<PinnedMemory, 2> staging_;
  uint64_t sent_ = 0;
  std::vector<int32_t> sequence_of_row_;
  std::vector<QueryTile> tiles_;
  std::vector<RopePosition> rope_positions_;
  DeltaChunks delta_;
  int32_t* const* delivery_ = nullptr;
  DraftChecks checks_;
};

}  // namespace nybble::cuda
