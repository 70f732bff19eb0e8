#include "backends/reference/kernels.h"

#include <fmt/core.h>

#include "formats/plain_weights.h"

namespace nybble::reference {
namespace {

template <typename Problem>
Refusal supports_all(const Platform& /*platform*/, const Problem& /*problem*/, const Arithmetic& /*arithmetic*/) {
  return std::nullopt;
}

}  // namespace

KernelTable kernels() {
  const Kernel<LinearProblem> linear = {
      kEmulation,
      +[](Backend& backend, const GroupedLinear& grouped) { return backend.load_emulated(grouped); },
      supports_all<LinearProblem>,
      [](const Platform& platform, const LinearProblem&, const Arithmetic&) -> std::string {
        return fmt::format("dequantized {}at every call, fp{} sums", platform.device == Device::kCuda ? "to bf16 " : "",
                           platform.device == Device::kCpu ? 64 : 32);
      },
      [](const Platform&, const LinearProblem& problem, const Arithmetic&) -> uint64_t {
        return PlainLayout(problem.scheme.weights, problem.inputs).row_bytes() * problem.outputs;
      },
      [](const Platform& platform, const LinearProblem&, const Arithmetic&) {
        if (platform.device == Device::kOpenCl) return kFp32Tolerance;
        return platform.device == Device::kCpu ? 1e-9 : kBf16LinearTolerance;
      }};
  const Kernel<AttentionProblem> attention = {
      kEmulation,
      +[](Backend& backend, const AttentionLayer& layer) { return backend.load_emulated(layer); },
      supports_all<AttentionProblem>,
      [](const Platform&, const AttentionProblem& problem, const Arithmetic& arithmetic) {
        return fmt::format("one key at a time, {} KV", to_string(problem.kv_type(arithmetic)));
      },
      [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) -> uint64_t {
        if (platform.device == Device::kCpu) return sizeof(float) * kPageTokens * problem.cached_values();
        if (platform.device == Device::kOpenCl) return problem.page_bytes(arithmetic, 8);
        // CUDA pads index keys, and heads in FP8.
        const size_t head_bytes = problem.fp8 ? round_up(problem.head_dim, 16) : sizeof(uint16_t) * problem.head_dim;
        return kPageTokens * ((problem.kv_heads + problem.value_heads()) * head_bytes +
                              sizeof(uint16_t) * round_up(problem.index.dim, 32));
      },
      [](const Platform& platform, const AttentionProblem&, const Arithmetic&) {
        return platform.device == Device::kCpu ? 1e-9 : kBf16AttentionTolerance;
      }};
  const auto state_bytes = [](const Platform& platform, const OpProblem& problem, const Arithmetic&) -> uint64_t {
    return problem.op->state_bytes(platform.activation_type());
  };
  const OpLoader load_op = [](Backend& backend, const OpProblem& problem) { return backend.load_portable(problem); };
  const Kernel<OpProblem> portable = {
      kPortable,
      load_op,
      supports_all<OpProblem>,
      [](const Platform&, const OpProblem&, const Arithmetic&) {
        return std::string("the op's own GPU kernel, in fp32");
      },
      state_bytes,
      [](const Platform& platform, const OpProblem& problem, const Arithmetic&) {
        return problem.output.is_fp32 || platform.activation_type() == Element::kF32 ? kFp32Tolerance : 0x1p-8;
      }};
  const Kernel<OpProblem> reference = {
      kReference,
      load_op,
      supports_all<OpProblem>,
      [](const Platform&, const OpProblem&, const Arithmetic&) { return std::string("the op's definition, in fp64"); },
      state_bytes,
      [](const Platform&, const OpProblem&, const Arithmetic&) { return 1e-9; }};
  return {{linear}, {attention}, {linear}, {portable, reference}};
}

}  // namespace nybble::reference
