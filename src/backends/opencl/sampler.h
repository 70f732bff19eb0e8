#pragma once

// Launches the OpenCL kernels that turn logits into tokens: log-probabilities, penalties and masks, filters, and the
// draw. backend.cpp calls it at the end of a step.

#include "backends/opencl/context.h"

namespace nybble::opencl {

// Draws the running step's tokens into Context::sampled.
class Sampler {
 public:
  explicit Sampler(Context& context);

  // Applies the running step's checks.
  void accept_drafts();
  void sample(const Matrix& logits);
  // A TokenScores for each output.
  const Buffer& scores() const { return scores_; }

 private:
  Context& context_;
  Buffer states_;
  Buffer raw_logits_;
  Buffer scores_;
  Launcher accept_drafts_;
  Launcher report_;
  Launcher count_awaited_;
  Launcher adjust_;
  Launcher filter_;
  Launcher draw_part_;
  Launcher pick_;
};

}  // namespace nybble::opencl
