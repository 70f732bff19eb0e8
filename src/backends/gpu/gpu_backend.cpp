#include "backends/gpu/gpu_backend.h"

namespace nybble::gpu {

void GpuBackend::allocate_results(const StepLimits& limits, FunctionRef<std::span<std::byte>(size_t)> allocate) {
  for (Results& set : results_)
    set = {allocate(sizeof(int32_t) * limits.outputs), allocate(sizeof(TokenScores) * limits.outputs)};
}

void GpuBackend::start_step(const Step& step, FunctionRef<void()> ops) {
  const auto set = static_cast<int>(started_ % 2);
  const size_t outputs = outputs_[set] = step.outputs();
  const Results results = {results_[set].tokens.first(sizeof(int32_t) * outputs),
                           results_[set].scores.first(step.reports() ? sizeof(TokenScores) * outputs : 0)};
  queue_step(step, results, ops);
  queue_reading(results, set);
  ++started_;
}

std::span<const int32_t> GpuBackend::finish_step() {
  const auto set = static_cast<int>(finished_++ % 2);
  wait_for_reading(set);
  return {reinterpret_cast<const int32_t*>(results_[set].tokens.data()), outputs_[set]};
}

const TokenScores& GpuBackend::scores(int output) const {
  return reinterpret_cast<const TokenScores*>(results_[(finished_ - 1) % 2].scores.data())[output];
}

}  // namespace nybble::gpu
