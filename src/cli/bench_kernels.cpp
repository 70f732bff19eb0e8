#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "backends/registry/registry.h"
#include "cli/commands.h"
#include "engine/kernel_benchmark.h"
#include "formats/quantizer.h"

namespace nybble::cli {

void bench_kernels(const ModelOptions& device, const BenchKernelsOptions& options) {
  const EngineOptions engine_options = device.resolved();
  LinearProblem problem{.outputs = options.shape.at(0), .inputs = options.shape.at(1)};
  if (options.format != "bf16") problem.scheme.weights = quantizer_format(options.format, problem.inputs);
  if (const std::string& name = engine_options.checkpoint.activations; name != "auto" && name != "none") {
    problem.scheme.activations = activation_rounding_named(name);
  }
  if (const int size = engine_options.checkpoint.rotation; size != 0) {
    problem.scheme.transform.rotation = block_hadamard(size, problem.inputs, "--shape");
  }

  const auto bytes = static_cast<double>(problem.scheme.weights.packed_bytes(problem.outputs, problem.inputs));
  Json cells = Json::array();
  std::string table = fmt::format("{} x {}, {}\n{:>6}{:>12}{:>10}{:>10}  kernel\n", problem.outputs, problem.inputs,
                                  to_string(problem.scheme), "rows", "us", "GB/s", "TFLOP/s");
  for (const KernelTiming& timing :
       time_linear(detect_platform(device.device), engine_options, problem, options.rows)) {
    cells.push_back({{"format", options.format},
                     {"n", problem.outputs},
                     {"k", problem.inputs},
                     {"m", timing.rows},
                     {"kernel", timing.kernel},
                     {"us", timing.microseconds}});
    const double operations = 2.0 * timing.rows * problem.outputs * problem.inputs;
    table += fmt::format("{:>6}{:>12.2f}{:>10.1f}{:>10.2f}  {}\n", timing.rows, timing.microseconds,
                         bytes / timing.microseconds / 1e3, operations / timing.microseconds / 1e6, timing.kernel);
  }
  print(options.json ? cells.dump() + "\n" : table);
}

}  // namespace nybble::cli
