#pragma once

// How a step runs on a GPU, whichever API drives it. The CUDA and the OpenCL back end derive from this.
//
// A step is queued and not waited for. Its tokens and scores come back into pinned memory, of which there are two sets,
// so that the host can queue one step while it reads the results of the last.

#include <array>

#include "ops/backend.h"

namespace nybble::gpu {

class GpuBackend : public Backend {
 public:
  void start_step(const Step& step, FunctionRef<void()> ops) final;
  std::span<const int32_t> finish_step() final;
  const TokenScores& scores(int output) const final;
  bool is_asynchronous() const final { return true; }

 protected:
  struct Results {
    std::span<std::byte> tokens;
    std::span<std::byte> scores;
  };

  // For the constructor. `allocate` gives pinned memory that outlives the steps.
  void allocate_results(const StepLimits& limits, FunctionRef<std::span<std::byte>(size_t)> allocate);

  // Sends the step to the device, and queues its kernels.
  virtual void queue_step(const Step& step, const Results& to, FunctionRef<void()> ops) = 0;
  // Queues copies of those results that the kernels do not write there themselves, and then a mark for `set` to wait
  // for.
  virtual void queue_reading(const Results& to, int set) = 0;
  virtual void wait_for_reading(int set) = 0;

 private:
  std::array<Results, 2> results_;
  std::array<size_t, 2> outputs_{};
  uint64_t started_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace nybble::gpu
