#include "engine/kernel_benchmark.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/strings.h"
#include "engine/kernel_loader.h"
#include "formats/random_weights.h"
#include "models/mixture.h"

namespace nybble {

namespace {

constexpr uint64_t kRotationBytes = uint64_t{400} << 20;

void require_memory(const Platform& platform, uint64_t needed) {
  if (needed > platform.memory_bytes) {
    fail("this shape needs {}, but {} has {}", format_bytes(needed), platform.name,
         format_bytes(platform.memory_bytes));
  }
}

void fill_at_random(Backend& backend, const Matrix& matrix, int rows) {
  WeightPanel values;
  RandomWeights({Element::kBF16}, rows, matrix.columns, ~uint64_t{0}).read_rows({0, rows}, values);
  backend.upload(values.values, matrix);
}

// `call(copy, rows)` runs one of `copies` layers.
std::vector<KernelTiming> time_calls(Backend& backend, const std::string& kernel, const std::vector<int>& row_counts,
                                     uint64_t copies, FunctionRef<void(uint64_t, int)> call) {
  std::vector<KernelTiming> timings;
  for (const int rows : row_counts) {
    // Many rows are bound by arithmetic on a CPU, where a whole rotation would only add minutes.
    const bool on_cpu = !backend.is_asynchronous();
    const uint64_t calls = on_cpu ? ceil_div(copies, ceil_div(rows, 16)) : copies;
    std::vector<double> seconds = backend.time(
        [&] {
          for (uint64_t copy = 0; copy < calls; ++copy) call(copy, rows);
        },
        on_cpu ? 5 : 11);
    std::ranges::sort(seconds);
    timings.push_back({rows, kernel, seconds[seconds.size() / 2] * 1e6 / static_cast<double>(calls)});
  }
  return timings;
}

Mixture random_mixture(const MixtureProblem& problem, uint64_t& seed) {
  const auto part = [&](const char* name, const Scheme& scheme, int outputs, int inputs) {
    return Part{name, scheme, {std::make_shared<RandomWeights>(scheme.weights, outputs, inputs, seed++)}};
  };
  const int hidden = problem.gate_up.inputs;
  const int width = problem.down.inputs;
  Mixture mixture{{std::vector<float>(hidden, 1), 1e-6F},
                  part("router", {}, problem.experts, hidden),
                  {{problem.experts, problem.top_k}}};
  for (int expert = 0; expert < problem.experts; ++expert) {
    mixture.experts.push_back({part("gate", problem.gate_up.scheme, width, hidden),
                               part("up", problem.gate_up.scheme, width, hidden),
                               part("down", problem.down.scheme, hidden, width)});
  }
  return mixture;
}

}  // namespace

std::vector<KernelTiming> time_linear(const Platform& platform, const EngineOptions& options,
                                      const LinearProblem& problem, const std::vector<int>& row_counts) {
  constexpr uint64_t kMostCopies = 2000;
  const Selection selection = select_linear(kernel_table(), platform, problem, options.arithmetic,
                                            resolve_overrides(kernel_table(), options.kernels));
  const int most_rows = *std::ranges::max_element(row_counts);
  const uint64_t count = std::clamp<uint64_t>(ceil_div(kRotationBytes, selection.bytes), 2, kMostCopies);
  require_memory(platform,
                 count * selection.bytes + 2 * sizeof(float) * most_rows * (problem.inputs + problem.outputs));
  const auto backend = create_backend(platform, {options.threads, options.arithmetic, {.rows = most_rows}, true});

  std::vector<std::unique_ptr<Linear>> copies;
  for (uint64_t copy = 0; copy < count; ++copy) {
    const auto weights = std::make_shared<RandomWeights>(problem.scheme.weights, problem.outputs, problem.inputs, copy);
    copies.push_back(backend->load_linear(selection.kernel, {problem, {{weights, {}}}}));
  }
  const Matrix input = backend->allocate(backend->activation_type(), most_rows, problem.inputs);
  const Matrix output = backend->allocate(backend->activation_type(), most_rows, problem.outputs);
  fill_at_random(*backend, input, most_rows);
  return time_calls(*backend, selection.kernel, row_counts, count,
                    [&](uint64_t copy, int rows) { copies[copy]->apply(input, output, rows); });
}

std::vector<KernelTiming> time_mixture(const Platform& platform, const EngineOptions& options,
                                       const MixtureProblem& problem, const std::vector<int>& row_counts) {
  constexpr uint64_t kMostCopies = 64;
  const uint64_t fitting = platform.memory_bytes / 2 / (problem.experts * problem.expert_bytes());
  const uint64_t count = std::clamp<uint64_t>(
      std::min(fitting, ceil_div(kRotationBytes, problem.top_k * problem.expert_bytes())), 1, kMostCopies);
  std::unique_ptr<Backend> backend;  // outlives the model's kernels
  Model model;
  model.hidden_size = problem.gate_up.inputs;
  for (uint64_t seed = 0; model.blocks.size() < count;) add_mixture_block(model, random_mixture(problem, seed));
  select_kernels(model, platform, options.arithmetic, resolve_overrides(kernel_table(), options.kernels));
  const StepLimits limits{.rows = *std::ranges::max_element(row_counts)};
  require_memory(platform, plan_memory(model, limits, Element::kF32, {}).total());

  backend = create_backend(platform, {options.threads, options.arithmetic, limits, true});
  load_kernels(model, *backend);
  model.workspace.allocate(*backend, limits.rows);
  const Matrix residual = backend->allocate(Element::kF32, limits.rows, model.hidden_size);
  fill_at_random(*backend, residual, limits.rows);
  return time_calls(*backend, model.linears.back().selection.kernel, row_counts, count, [&](uint64_t copy, int rows) {
    model.blocks[copy]->apply(*backend, model.workspace, residual, rows);
  });
}

}  // namespace nybble
