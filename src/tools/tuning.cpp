#include "tools/tuning.h"

#include <algorithm>
#include <variant>

#include "base/log.h"

namespace nybble {
namespace {

struct Workload {
  std::variant<LinearProblem, MoeProblem> problem;
  int max_tokens = 0;

  bool operator==(const Workload&) const = default;
};

// What is done to the inputs does not bear on the tile, and would make every layer a workload of its own.
LinearProblem gemm_of(const LinearSlot& slot) {
  LinearProblem problem = slot.grouped.problem();
  problem.scheme.transform = {};
  return problem;
}

std::vector<Workload> workloads_of(const Plan& plan) {
  using enum LinearSlot::Role;
  constexpr int kMaxHeadTokens = 1024;  // a head sees a row for each sequence, not for each token
  const int rows = plan.backend.limits.rows;
  std::vector<Workload> workloads;
  const auto add = [&](const Workload& workload) {
    if (std::ranges::find(workloads, workload) == workloads.end()) workloads.push_back(workload);
  };
  std::optional<LinearProblem> gate_up;
  for (const LinearSlot& slot : plan.model->linears) {
    if (slot.offloaded) continue;
    const LinearProblem problem = gemm_of(slot);
    if (!slot.grouped.routing) {
      if (slot.role != kEmbedding) add({problem, slot.role == kHead ? std::min(rows, kMaxHeadTokens) : rows});
    } else if (slot.role == kExperts && problem.epilogue == Epilogue::kGated) {
      gate_up = problem;
    } else if (slot.role == kExperts && gate_up && !slot.grouped.norm) {
      add({MoeProblem{*gate_up, problem, slot.grouped.routing->experts, slot.grouped.routing->top_k}, rows});
    }
  }
  return workloads;
}

}  // namespace

std::vector<TunedTile> tune_tiles(const Plan& plan, EngineOptions options) {
  constexpr uint64_t kMaxCopies = 16;
  options.tiles = {};
  const std::vector<Workload> workloads = workloads_of(plan);
  std::vector<TunedTile> tuned;
  for (const Workload& workload : workloads) {
    const size_t last_bucket = bucket_of(workload.max_tokens);
    KernelBenchmark benchmark = std::visit(
        [&](const auto& problem) {
          return KernelBenchmark(plan.platform, options, problem, kTokenBuckets[last_bucket], kMaxCopies);
        },
        workload.problem);
    notice("timing layer {} of {}", &workload - workloads.data() + 1, workloads.size());
    for (size_t bucket = 0; bucket <= last_bucket; ++bucket) {
      for (size_t gemm = 0; gemm < benchmark.gemms().size(); ++gemm) {
        const std::vector<TileTiming> timings = benchmark.time_tiles(gemm, kTokenBuckets[bucket]);
        if (timings.empty()) continue;
        const TileTiming best = std::ranges::min(timings, {}, &TileTiming::microseconds);
        tuned.push_back(
            {{benchmark.gemms()[gemm], best.tile}, best.microseconds, benchmark.microseconds(kTokenBuckets[bucket])});
        tuned.back().row.key.tokens = kTokenBuckets[bucket];
      }
    }
  }
  return tuned;
}

}  // namespace nybble
