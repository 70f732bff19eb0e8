#include <fmt/core.h>

#include <cmath>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/json_value.h"
#include "cli/commands.h"
#include "formats/quantizer.h"
#include "tools/kernel_benchmark.h"

namespace nybble::cli {
namespace {

LinearProblem problem_of(const std::string& format, const CheckpointOptions& options, int outputs, int inputs) {
  LinearProblem problem{.outputs = outputs, .inputs = inputs};
  if (format != "bf16") problem.scheme.weights = quantizer_format(format, inputs);
  if (options.activations != "auto" && options.activations != "none")
    problem.scheme.activations = activation_rounding_named(options.activations);
  if (options.rotation != 0) problem.scheme.transform.rotation = block_hadamard(options.rotation, inputs, "--shape");
  return problem;
}

}  // namespace

void bench_kernels(const ModelOptions& device, const BenchKernelsOptions& options) {
  const EngineOptions engine_options = device.resolved();
  const Platform platform = detect_platform(device.device);
  const LinearProblem problem =
      problem_of(options.format, engine_options.checkpoint, options.shape.at(0), options.shape.at(1));
  std::optional<MoeProblem> moe;
  if (options.experts > 0) {
    if (problem.outputs % 2 != 0)
      fail("--shape gives {} rows, which are not gate and up in equal parts", problem.outputs);
    if (options.top_k > options.experts) fail("--top-k {} is more than the {} experts", options.top_k, options.experts);
    moe = {problem, problem_of(options.format, engine_options.checkpoint, problem.inputs, problem.outputs / 2),
           options.experts, options.top_k};
  }

  const int max_rows = std::ranges::max(options.rows);
  KernelBenchmark benchmark = moe ? KernelBenchmark(platform, engine_options, *moe, max_rows)
                                  : KernelBenchmark(platform, engine_options, problem, max_rows);
  const std::string& kernel = benchmark.kernel();

  Json cells = Json::array();
  std::string table = fmt::format(
      "{} x {}, {}{}\n{:>6}{:>12}{:>10}{:>10}  kernel\n", problem.outputs, problem.inputs, to_string(problem.scheme),
      moe ? fmt::format(", {} of {} experts", options.top_k, options.experts) : "", "rows", "us", "GB/s", "TFLOP/s");
  const auto report = [&](int rows, const TileTiming& timing) {
    cells.push_back({{"format", options.format},
                     {"n", problem.outputs},
                     {"k", problem.inputs},
                     {"m", rows},
                     {"kernel", kernel},
                     {"us", timing.microseconds}});
    const bool forced = timing.tile != Tile{};
    if (forced) cells.back()["tile"] = to_string(timing.tile);
    double operations = 2.0 * rows * problem.outputs * problem.inputs;
    auto bytes = static_cast<double>(problem.scheme.weights.packed_bytes(problem.outputs, problem.inputs));
    if (moe) {
      const double untouched = std::pow(1 - static_cast<double>(options.top_k) / options.experts, rows);
      bytes = options.experts * (1 - untouched) * static_cast<double>(moe->expert_bytes());
      operations *= 1.5 * options.top_k;
    }
    table += fmt::format("{:>6}{:>12.2f}{:>10.1f}{:>10.2f}  {}{}\n", rows, timing.microseconds,
                         bytes / timing.microseconds / 1e3, operations / timing.microseconds / 1e6, kernel,
                         forced ? ", " + to_string(timing.tile) : "");
  };
  for (const int rows : options.rows) {
    report(rows, {{}, benchmark.microseconds(rows)});
    if (!options.all_tiles) continue;
    for (const TileTiming& timing : benchmark.time_tiles(0, rows)) report(rows, timing);
  }
  print(options.json ? cells.dump() + "\n" : table);
}

}  // namespace nybble::cli
