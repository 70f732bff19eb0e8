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

struct MixtureProblem {
  LinearProblem gate_up;
  LinearProblem down;
  int experts = 0;
  int top_k = 0;

  uint64_t expert_bytes() const {
    return gate_up.scheme.weights.packed_bytes(gate_up.outputs, gate_up.inputs) +
           down.scheme.weights.packed_bytes(down.outputs, down.inputs);
  }
};

// The same for a whole layer of experts, from the norm and a random router to the sum. The experts that one token
// touches add up to 400 MiB over the copies, if memory allows.
std::vector<KernelTiming> time_mixture(const Platform& platform, const EngineOptions& options,
                                       const MixtureProblem& problem, const std::vector<int>& row_counts);

}  // namespace nybble
