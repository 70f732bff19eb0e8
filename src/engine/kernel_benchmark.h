#pragma once

#include <string>
#include <vector>

#include "engine/plan.h"

namespace nybble {

struct KernelTiming {
  int rows = 0;
  std::string kernel;
  double microseconds = 0;
};

// Times y = x W^T on random data, for each count of rows. Each call gets another copy of W, with 400 MiB in rotation,
// so that no cache holds it. The calls run as a chain, like a model's; the result is the median of the runs, per call.
std::vector<KernelTiming> time_linear(const Platform& platform, const EngineOptions& options,
                                      const LinearProblem& problem, const std::vector<int>& row_counts);

}  // namespace nybble
