#include "engine/kernel_benchmark.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/strings.h"
#include "formats/random_weights.h"

namespace nybble {

std::vector<KernelTiming> time_linear(const Platform& platform, const EngineOptions& options,
                                      const LinearProblem& problem, const std::vector<int>& row_counts) {
  constexpr uint64_t kRotationBytes = uint64_t{400} << 20;
  constexpr uint64_t kMostCopies = 2000;
  const Selection selection = select_linear(kernel_table(), platform, problem, options.arithmetic,
                                            resolve_overrides(kernel_table(), options.kernels));
  const int most_rows = *std::ranges::max_element(row_counts);
  const uint64_t count = std::clamp<uint64_t>(ceil_div(kRotationBytes, selection.bytes), 2, kMostCopies);
  const uint64_t needed = count * selection.bytes + 2 * sizeof(float) * most_rows * (problem.inputs + problem.outputs);
  if (needed > platform.memory_bytes) {
    fail("this shape needs {}, but {} has {}", format_bytes(needed), platform.name,
         format_bytes(platform.memory_bytes));
  }
  const auto backend = create_backend(platform, {options.threads, options.arithmetic, {.rows = most_rows}, true});

  std::vector<std::unique_ptr<Linear>> copies;
  for (uint64_t copy = 0; copy < count; ++copy) {
    const auto weights = std::make_shared<RandomWeights>(problem.scheme.weights, problem.outputs, problem.inputs, copy);
    copies.push_back(backend->load_linear(selection.kernel, {problem, {{weights, {}}}}));
  }
  const Matrix input = backend->allocate(backend->activation_type(), most_rows, problem.inputs);
  const Matrix output = backend->allocate(backend->activation_type(), most_rows, problem.outputs);
  WeightPanel values;
  RandomWeights({Element::kBF16}, most_rows, problem.inputs, count).read_rows({0, most_rows}, values);
  backend->upload(values.values, input);

  std::vector<KernelTiming> timings;
  for (const int rows : row_counts) {
    // Many rows are bound by arithmetic on a CPU, where a whole rotation would only add minutes.
    const bool on_cpu = platform.device == Device::kCpu;
    const uint64_t calls = on_cpu ? ceil_div(count, ceil_div(rows, 16)) : count;
    std::vector<double> seconds = backend->time(
        [&] {
          for (uint64_t call = 0; call < calls; ++call) copies[call]->apply(input, output, rows);
        },
        on_cpu ? 5 : 11);
    std::ranges::sort(seconds);
    timings.push_back({rows, selection.kernel, seconds[seconds.size() / 2] * 1e6 / static_cast<double>(calls)});
  }
  return timings;
}

}  // namespace nybble
