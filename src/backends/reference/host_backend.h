#pragma once

// The back end on host memory, which runs the reference of every op. Tests and `verify` compare all kernels with it,
// and the CPU back end derives from it.

#include <array>
#include <vector>

#include "base/host_buffer.h"
#include "base/thread_pool.h"
#include "ops/backend.h"

namespace nybble::reference {

struct Routes {
  std::vector<int32_t> choices;  // by pair
  std::vector<float> weights;
  std::vector<int32_t> pairs;   // sorted by expert
  std::vector<int32_t> starts;  // of each expert's pairs, and the end of the last

  Range of(size_t expert) const { return {starts[expert], starts[expert + 1]}; }
};

// The emulation of every op, on fp32 activations in host memory. The CPU back end extends it with fast kernels.
class HostBackend : public Backend {
 public:
  explicit HostBackend(const BackendOptions& options);

  const BackendOptions& options() const { return options_; }
  ThreadPool& pool() { return pool_; }
  Routes& routes() { return routes_; }
  // The running step.
  const Step& step() const { return *step_; }
  // For an op that works on this state.
  OpHost op_host(float* state) { return {pool_, step_, state}; }
  // Linear::look_up() for a table of these tokens, of which `unpack(index, values)` writes a row.
  void look_up(Range tokens, const Matrix& output, FunctionRef<void(int, float*)> unpack);

  Element activation_type() const override { return Element::kF32; }
  Matrix allocate(Element type, int rows, int columns) override;
  void upload(std::span<const float> values, const Matrix& matrix) override;
  void download(const Matrix& matrix, std::span<float> values) override;

  std::unique_ptr<Linear> load_emulated(const GroupedLinear& grouped) override;
  std::unique_ptr<Attention> load_emulated(const AttentionLayer& layer) override;
  std::unique_ptr<OpKernel> load_portable(const OpProblem& problem) override;
  std::unique_ptr<Router> load_router(const Routing& routing) override;

  void start_step(const Step& step, FunctionRef<void()> ops) override;
  std::span<const int32_t> finish_step() override { return sampled_[++finished_ % 2]; }
  const TokenScores& scores(int output) const override { return scores_[finished_ % 2][output]; }
  bool is_asynchronous() const override { return false; }

  void all_reduce(const Matrix& matrix, int rows) override { options_.ranks->all_reduce(matrix, rows); }
  void all_gather(const Matrix& matrix, int rows) override { options_.ranks->all_gather(matrix, rows); }
  void sample(const Matrix& logits) override;
  void quantize(const Matrix& weights, const PackedMatrix& packed) override;
  void round(const ActivationRounding& rounding, const Matrix& from, const Matrix& to, int rows) override;
  std::vector<double> time(FunctionRef<void()> ops, int runs) override;

 protected:
  // Draws from finite logits, with the penalties already applied.
  virtual int32_t draw(std::span<const float> logits, const SamplingRow& row, int worker);

 private:
  BackendOptions options_;
  ThreadPool pool_;
  std::vector<HostBuffer> matrices_;
  Routes routes_;
  const Step* step_ = nullptr;
  std::array<std::vector<int32_t>, 2> sampled_;  // of step number n, counted from 1, at n % 2
  std::array<std::vector<TokenScores>, 2> scores_;
  std::vector<std::vector<float>> raw_logits_;  // by worker
  uint64_t started_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace nybble::reference
