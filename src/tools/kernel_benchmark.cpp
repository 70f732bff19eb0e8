#include "tools/kernel_benchmark.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/strings.h"
#include "engine/kernel_loader.h"
#include "formats/random_weights.h"
#include "layers/moe.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble {

namespace {

constexpr uint64_t kRotationBytes = uint64_t{400} << 20;

void fill_at_random(Backend& backend, const Matrix& matrix, int rows) {
  WeightPanel values;
  RandomWeights({Element::kBF16}, rows, matrix.columns, ~uint64_t{0}).read_rows({0, rows}, values);
  backend.upload(values.values, matrix);
}

MoeParts random_moe(const MoeProblem& problem, uint64_t& seed) {
  const auto part = [&](const char* name, const Scheme& scheme, int outputs, int inputs) {
    return Part{name, scheme, {std::make_shared<RandomWeights>(scheme.weights, outputs, inputs, seed++)}};
  };
  const int hidden = problem.gate_up.inputs;
  const int width = problem.down.inputs;
  MoeParts moe{part("router", {}, problem.experts, hidden), {{problem.experts, problem.top_k}}};
  for (int expert = 0; expert < problem.experts; ++expert) {
    moe.experts.push_back({part("gate", problem.gate_up.scheme, width, hidden),
                           part("up", problem.gate_up.scheme, width, hidden),
                           part("down", problem.down.scheme, hidden, width)});
  }
  return moe;
}

}  // namespace

KernelBenchmark::KernelBenchmark(const Platform& platform, const EngineOptions& options, const LinearProblem& problem,
                                 int max_rows, uint64_t max_copies)
    : copies_(std::clamp<uint64_t>(
          ceil_div(kRotationBytes, problem.scheme.weights.packed_bytes(problem.outputs, problem.inputs)), 2,
          max_copies)),
      gemms_(1) {
  for (uint64_t copy = 0; copy < copies_; ++copy) {
    const auto weights = std::make_shared<RandomWeights>(problem.scheme.weights, problem.outputs, problem.inputs, copy);
    model_->linears.push_back({{"the layer"}, GroupedLinear::of({problem, {{weights, {}}}})});
  }
  load(platform, options, max_rows, 2 * sizeof(float) * max_rows * (problem.inputs + problem.outputs));
  const Element narrow = backend_->activation_type();
  input_ = backend_->allocate(narrow, max_rows, problem.inputs);
  output_ = backend_->allocate(problem.epilogue == Epilogue::kAccumulate ? Element::kF32 : narrow, max_rows,
                               problem.output_columns());
  fill_at_random(*backend_, input_, max_rows);
}

KernelBenchmark::KernelBenchmark(const Platform& platform, const EngineOptions& options, const MoeProblem& problem,
                                 int max_rows, uint64_t max_copies)
    : gemms_(2) {
  const uint64_t fitting = platform.memory_bytes / 2 / (problem.experts * problem.expert_bytes());
  copies_ = std::clamp<uint64_t>(std::min(fitting, ceil_div(kRotationBytes, problem.top_k * problem.expert_bytes())), 1,
                                 max_copies);
  Program program;
  const int hidden = problem.gate_up.inputs;
  const View residual = program.main.logits = program.add_value("residual", ValueType::kFloat32, hidden);
  for (uint64_t seed = 0, copy = 0; copy < copies_; ++copy) {
    const View normed = program.add(RmsNormOp({std::vector<float>(hidden, 1), 1e-6F}), {residual},
                                    program.add_value("normed", ValueType::kActivation, hidden));
    add_moe(program, "the layer", random_moe(problem, seed), normed, residual);
  }
  model_ = std::make_unique<Model>(std::move(program));
  load(platform, options, max_rows, model_->activation_bytes({.rows = max_rows}, Element::kF32));
  model_->allocate_activations(*backend_, nullptr, {.rows = max_rows});
  fill_at_random(*backend_, model_->matrix_of(residual), max_rows);
}

void KernelBenchmark::load(const Platform& platform, const EngineOptions& options, int max_rows, uint64_t extra_bytes) {
  select_kernels(*model_, platform, options.arithmetic, resolve_overrides(kernel_table(), options.kernels));
  choose_tiles(*model_, platform, options);
  uint64_t needed = extra_bytes;
  for (const LinearSlot& linear : model_->linears) needed += linear.selection.bytes;
  if (needed > platform.memory_bytes) {
    fail("this shape needs {}, but {} has {}", format_bytes(needed), platform.name,
         format_bytes(platform.memory_bytes));
  }
  for (size_t gemm = 0; gemm < gemms_.size(); ++gemm)
    gemms_[gemm] = TileKey::of(platform.name, slot(0, gemm).selection.kernel, slot(0, gemm).grouped,
                               options.arithmetic.batch_invariant);
  backend_ = create_backend(platform, {options.threads, options.arithmetic, {.rows = max_rows}, true});
  load_kernels(*model_, *backend_);
}

// A copy's GEMMs are its last slots.
const LinearSlot& KernelBenchmark::slot(size_t copy, size_t gemm) const {
  return model_->linears[(copy + 1) * (model_->linears.size() / copies_) - gemms_.size() + gemm];
}

double KernelBenchmark::microseconds(int rows) {
  // Many rows are bound by arithmetic on a CPU, where a whole rotation would only add minutes.
  const bool on_cpu = !backend_->is_asynchronous();
  const size_t calls = on_cpu ? ceil_div(copies_, ceil_div(rows, 16)) : copies_;
  const int model_calls = model_->call_count() / static_cast<int>(copies_) * static_cast<int>(calls);
  std::vector<double> seconds = backend_->time(
      [&] {
        if (model_calls > 0) return model_->run({0, model_calls}, Pass::kMain, rows, 0);
        for (size_t copy = 0; copy < calls; ++copy) model_->linears[copy].kernel->apply(input_, output_, rows);
      },
      on_cpu ? 5 : 11);
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2] * 1e6 / static_cast<double>(calls);
}

std::vector<TileTiming> KernelBenchmark::time_tiles(size_t gemm, int rows) {
  const auto use = [&](const TileChoices& choices) {
    for (size_t copy = 0; copy < copies_; ++copy) slot(copy, gemm).kernel->tiles = choices;
  };
  std::vector<TileTiming> timings;
  for (const Tile tile : slot(0, gemm).kernel->legal_tiles(rows)) {
    use(everywhere(tile));
    timings.push_back({tile, microseconds(rows)});
  }
  use(slot(0, gemm).selection.tiles);
  return timings;
}

}  // namespace nybble
