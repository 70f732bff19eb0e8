#pragma once

// Times one GEMM or one MoE layer outside any model, for the kernel benchmark (cli/bench_kernels.cpp) and for `tune`.

#include <memory>
#include <string>
#include <vector>

#include "engine/plan.h"

namespace nybble {

struct MoeProblem {
  LinearProblem gate_up;
  LinearProblem down;
  int experts = 0;
  int top_k = 0;

  bool operator==(const MoeProblem&) const = default;
  uint64_t expert_bytes() const {
    return gate_up.scheme.weights.packed_bytes(gate_up.outputs, gate_up.inputs) +
           down.scheme.weights.packed_bytes(down.outputs, down.inputs);
  }
};

struct TileTiming {
  Tile tile;
  double microseconds = 0;
};

// Times a layer on random data. Each call gets another copy of the weights, with 400 MiB in rotation if `max_copies`
// and memory allow, so that no cache holds them. The calls run as a chain, like a model's.
class KernelBenchmark {
 public:
  // y = x W^T
  KernelBenchmark(const Platform& platform, const EngineOptions& options, const LinearProblem& problem, int max_rows,
                  uint64_t max_copies = 2000);
  // A whole layer of experts, from the norm and a random router to the sum. Copies are counted by the bytes that one
  // token reads.
  KernelBenchmark(const Platform& platform, const EngineOptions& options, const MoeProblem& problem, int max_rows,
                  uint64_t max_copies = 64);

  const std::string& kernel() const { return model_->linears.back().selection.kernel; }
  // The layer, or both grouped GEMMs of the experts.
  const std::vector<TileKey>& gemms() const { return gemms_; }

  // The median over the runs, for one call.
  double microseconds(int rows);
  // The same with each legal tile of one GEMM.
  std::vector<TileTiming> time_tiles(size_t gemm, int rows);

 private:
  void load(const Platform& platform, const EngineOptions& options, int max_rows, uint64_t extra_bytes);
  const LinearSlot& slot(size_t copy, size_t gemm) const;

  std::unique_ptr<Backend> backend_;  // outlives the model's kernels
  std::unique_ptr<Model> model_ = std::make_unique<Model>();
  size_t copies_ = 0;
  std::vector<TileKey> gemms_;
  Matrix input_;
  Matrix output_;
};

}  // namespace nybble
