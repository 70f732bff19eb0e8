#pragma once

// What the back end asks of the sampling kernels, and the memory that they work in.

#include "backends/cuda/device_step.h"
#include "backends/cuda/queue.h"
#include "ops/draft_check.h"

namespace nybble::cuda {

// One an output.
struct DrawState {
  unsigned long long best;  // zero between steps, as is `arrivals`
  uint32_t arrivals;
  float highest;
  uint32_t farthest_kept;
  float raw_highest;
  float log_total;
  // For a search of top-p's cut that several blocks share.
  bool is_searching;
  uint32_t cut;
  unsigned long long target;
};

inline constexpr int kSegmentTokens = 256;
inline constexpr int kCutBins = 2048;

// What is known of so many consecutive logits.
struct LogitSegment {
  unsigned long long best;  // the largest, and its token
  float total;              // of their exponentials, over the largest's
  int32_t listed;           // entry i of a row's list of segments is in its segment i
};

struct SamplingMemory {
  DrawState* states = nullptr;
  LogitSegment* segments = nullptr;    // [output][segment]
  unsigned long long* bins = nullptr;  // [output][kCutBins], zero between steps
  // Where on the host the tokens go too. Steps differ in that, so a graph finds it in the step's memory.
  int32_t* const* delivery = nullptr;
};
cudaError_t launch_sampling(const Queue& queue, const DeviceStep& step, const Matrix& logits,
                            const SamplingMemory& memory);

// Applies a step's checks to its rows of outputs and its noise, before its other kernels.
struct DraftChecks {
  const DraftCheck* checks = nullptr;
  int count = 0;
  int32_t* output_rows = nullptr;
  SamplingRow* sampling = nullptr;
};
cudaError_t launch_accept_drafts(const Queue& queue, const DraftChecks& checks, const int32_t* sampled);

}  // namespace nybble::cuda
