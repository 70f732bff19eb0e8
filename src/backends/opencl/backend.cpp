#include "backends/opencl/backend.h"

#include <optional>

#include "backends/gpu/gpu_backend.h"
#include "backends/opencl/collectives.h"
#include "backends/opencl/context.h"
#include "backends/opencl/sampler.h"
#include "base/stopwatch.h"

namespace nybble::opencl {
namespace {

class OpenClBackend : public gpu::GpuBackend {
 public:
  OpenClBackend(const Platform& platform, const BackendOptions& options)
      : context_{options, ThreadPool(options.threads), Queue(platform)} {
    allocate_results(options.limits, [&](size_t bytes) { return queue_.allocate_pinned(bytes); });
    if (options.ranks != nullptr) collectives_.emplace(queue_, *options.ranks);
  }

  Context& context() { return context_; }
  Element activation_type() const override { return Element::kF32; }

  Matrix allocate(Element /*type*/, int rows, int columns) override {
    if (collectives_) collectives_->reserve(columns);
    return queue_.allocate_matrix(rows, columns, round_up(columns, kRowAlignment));
  }
  void upload(std::span<const float> values, const Matrix& matrix) override { queue_.write(matrix, values); }
  void download(const Matrix& matrix, std::span<float> values) override { queue_.read(matrix, values); }

  std::unique_ptr<Linear> load_emulated(const GroupedLinear& grouped) override {
    return emulate_linear(context_, grouped);
  }
  std::unique_ptr<Router> load_router(const Routing& routing) override {
    return opencl::load_router(context_, routing);
  }
  std::unique_ptr<Attention> load_emulated(const AttentionLayer& layer) override {
    return emulate_attention(context_, layer);
  }
  std::unique_ptr<OpKernel> load_portable(const OpProblem& problem) override {
    return load_portable_op(context_, problem);
  }

  void all_reduce(const Matrix& matrix, int rows) override { collectives_->all_reduce(matrix, rows); }
  void all_gather(const Matrix& matrix, int rows) override { collectives_->all_gather(matrix, rows); }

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
  void queue_step(const Step& step, const Results& /*to*/, FunctionRef<void()> ops) override {
    context_.step.send(step);
    try {
      sampler_.accept_drafts();
      ops();
    } catch (...) {
      // The next step may then fill either half of the staging memory.
      queue_.finish();
      throw;
    }
  }

  void queue_reading(const Results& to, int set) override {
    if (!to.scores.empty()) queue_.start_read(sampler_.scores(), to.scores);
    queue_.start_read(context_.sampled, to.tokens);
    marks_[set] = queue_.mark();
  }

  void wait_for_reading(int set) override { wait_for(marks_[set], "finish a step"); }

  Context context_;
  Queue& queue_ = context_.queue;
  Sampler sampler_{context_};
  std::optional<Collectives> collectives_;
  std::array<Owned<cl_event>, 2> marks_;
};

}  // namespace

Context& context_of(Backend& backend) { return dynamic_cast<OpenClBackend&>(backend).context(); }

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options) {
  return std::make_unique<OpenClBackend>(platform, options);
}

}  // namespace nybble::opencl
