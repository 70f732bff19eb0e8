#include "backends/opencl/backend.h"

#include <algorithm>

#include "backends/opencl/context.h"
#include "backends/opencl/sampler.h"
#include "base/stopwatch.h"

namespace nybble::opencl {
namespace {

class OpenClBackend : public Backend {
 public:
  OpenClBackend(const Platform& platform, const BackendOptions& options)
      : context_{options, ThreadPool(options.threads), Queue(platform)} {
    for (Result& result : results_) {
      result.tokens = queue_.allocate_pinned(context_.sampled.bytes);
      result.scores = queue_.allocate_pinned(sampler_.scores().bytes);
    }
  }

  Element activation_type() const override { return Element::kF32; }

  Matrix allocate(Element /*type*/, int rows, int columns) override {
    constexpr size_t kStagedFloats = size_t{1} << 20;
    if (context_.options.ranks != nullptr)
      own_sums_.resize(std::max({own_sums_.size(), kStagedFloats, size_t{1} * columns}));
    return queue_.allocate_matrix(rows, columns, round_up(columns, kRowAlignment));
  }
  void upload(std::span<const float> values, const Matrix& matrix) override { queue_.write(matrix, values); }
  void download(const Matrix& matrix, std::span<float> values) override { queue_.read(matrix, values); }

  std::unique_ptr<Linear> load_bank(std::string_view kernel, const LinearBank& bank) override {
    return opencl::load_bank(context_, kernel, bank);
  }
  std::unique_ptr<Router> load_router(const Routing& routing) override {
    return opencl::load_router(context_, routing);
  }
  std::unique_ptr<Attention> load_attention(std::string_view kernel, const AttentionLayer& layer) override {
    return opencl::load_attention(context_, kernel, layer);
  }

  void start_step(const Step& step, FunctionRef<void()> ops) override {
    context_.step.send(step);
    try {
      ops();
    } catch (...) {
      // The next step may then fill either half of the staging memory.
      queue_.finish();
      throw;
    }
    Result& result = results_[started_ % 2];
    result.count = step.outputs();
    if (context_.step.reports)
      queue_.start_read(sampler_.scores(), result.scores.first(sizeof(TokenScores) * result.count));
    queue_.start_read(context_.sampled, result.tokens.first(sizeof(int32_t) * result.count));
    result.ready = queue_.mark();
    ++started_;
  }

  std::span<const int32_t> finish_step() override {
    const Result& result = results_[finished_++ % 2];
    cl_event ready = result.ready.get();
    check(cl().wait(1, &ready), "finish a step");
    return {reinterpret_cast<const int32_t*>(result.tokens.data()), result.count};
  }

  const TokenScores& scores(int output) const override {
    return reinterpret_cast<const TokenScores*>(results_[(finished_ - 1) % 2].scores.data())[output];
  }

  bool is_asynchronous() const override { return true; }

  void gather_outputs(const Matrix& from, const Matrix& to) override {
    const DeviceStep& step = context_.step;
    gather_({step.outputs, gather_.groups_for(from.columns)}, from, to, from.columns, step.words, step.places);
  }
  void gate(const Gating& gating, const Matrix& gate_up, const Matrix& output, int rows) override {
    gate_({rows, gate_.groups_for(output.columns)}, gate_up, output, output.columns, args_of(gating));
  }
  void copy(const Matrix& from, const Matrix& to, int rows, const RowNorm& norm) override {
    copy_({rows}, from, to, from.columns, Matrix{const_cast<float*>(norm.weight)}, int{norm.weight != nullptr},
          norm.epsilon);
  }
  void clear(const Matrix& matrix, int rows) override {
    clear_({rows, clear_.groups_for(matrix.columns)}, matrix, matrix.columns);
  }

  // Through the host, as many rows at a time as fit there.
  void sum_over_ranks(const Matrix& matrix, int rows) override {
    if (context_.options.ranks == nullptr) return;
    const int batch = static_cast<int>(own_sums_.size()) / matrix.columns;
    for (int first = 0; first < rows; first += batch) {
      const int count = std::min(batch, rows - first);
      const std::span<float> values(own_sums_.data(), size_t{1} * count * matrix.columns);
      const Matrix part = {matrix.row<float>(first), matrix.type, matrix.columns, matrix.stride};
      queue_.read(part, values);
      context_.options.ranks->sum({values.data(), Element::kF32, matrix.columns, matrix.columns}, count);
      queue_.write(part, values);
    }
  }

  void sample(const Matrix& logits) override { sampler_.sample(logits); }

  std::vector<double> time(FunctionRef<void()> ops, int runs) override {
    std::vector<double> seconds;
    for (int run = 0; run <= runs; ++run) {
      const Stopwatch clock;
      ops();
      queue_.finish();
      if (run > 0) seconds.push_back(clock.seconds());
    }
    return seconds;
  }

 private:
  struct Result {
    std::span<std::byte> tokens;
    std::span<std::byte> scores;
    Owned<cl_event> ready;
    size_t count = 0;
  };

  Context context_;
  Queue& queue_ = context_.queue;
  Sampler sampler_{context_};
  Launcher gather_{queue_, "gather_rows", kWideGroup};
  Launcher gate_{queue_, "gate_rows", kWideGroup};
  Launcher copy_{queue_, "copy_rows", kWideGroup};
  Launcher clear_{queue_, "clear_rows", kWideGroup};
  std::vector<float> own_sums_;
  std::array<Result, 2> results_;
  uint64_t started_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options) {
  return std::make_unique<OpenClBackend>(platform, options);
}

}  // namespace nybble::opencl
