#include <fmt/core.h>

#include "backends/opencl/backend.h"
#include "backends/opencl/limits.h"
#include "backends/opencl/loaders.h"
#include "backends/opencl/matrix_units.h"
#include "backends/opencl/strips.h"

namespace nybble::opencl {
namespace {

constexpr bool kIsBuilt = NYBBLE_IS_BUILT;

Refusal needs_opencl(const Platform& platform) {
  if (platform.device == Device::kOpenCl) return std::nullopt;
  return "needs an OpenCL device";
}

Refusal needs_matrix_unit(const Platform& platform, const Arithmetic& arithmetic) {
  if (platform.extensions.matrix_unit == MatrixUnit::kNone) return "needs a device with matrix instructions";
  if (Refusal refusal = unless_passed(platform.extensions.matrix_test, matrix_instance(platform).instruction))
    return refusal;
  if (arithmetic.float32) return "computes in bf16, and --dtype asks for float32";
  if (arithmetic.batch_invariant) return "rounds otherwise than a decode step, and --batch-invariant is set";
  return std::nullopt;
}

constexpr Kernel<LinearProblem> kFused = {
    "opencl_fused",
    kIsBuilt ? load_fused_linear : nullptr,
    [](const Platform& platform, const LinearProblem& problem, const Arithmetic&) -> Refusal {
      if (Refusal refusal = needs_opencl(platform)) return refusal;
      const int group = problem.scheme.weights.group;
      if (group % kShortestRun == 0) return std::nullopt;
      return fmt::format("takes groups of a multiple of {} inputs, not of {}", kShortestRun, group);
    },
    [](const Platform& platform, const LinearProblem& problem, const Arithmetic&) {
      return fmt::format("{}{}fp32 products{}, fp32 sums",
                         problem.scheme.weights.has_scales() ? "weights decoded on the chip, " : "",
                         problem.scheme.activations ? "activations rounded as declared, " : "",
                         takes_integer_dots(platform, problem.scheme) ? ", integer ones for a few rows" : "");
    },
    [](const Platform&, const LinearProblem& problem, const Arithmetic&) {
      return StripLayout(problem, false).bytes();
    },
    [](const Platform&, const LinearProblem&, const Arithmetic&) { return kFp32Tolerance; }};

constexpr Kernel<LinearProblem> kMatrix = {
    "opencl_matrix",
    kIsBuilt ? load_matrix_linear : nullptr,
    [](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) -> Refusal {
      if (Refusal refusal = kFused.supports(platform, problem, arithmetic)) return refusal;
      return needs_matrix_unit(platform, arithmetic);
    },
    [](const Platform& platform, const LinearProblem& problem, const Arithmetic&) {
      if (scaled_input_of(platform.extensions.matrix_unit, problem.scheme))
        return std::string(
            "activations rounded as declared, MX codes for scaled MFMA, fp32 products for a few rows, fp32 sums");
      return fmt::format("{}both sides rounded to bf16 for {}, {} products for a few rows, fp32 sums",
                         problem.scheme.activations ? "activations rounded as declared, " : "",
                         matrix_instance(platform).instruction,
                         takes_integer_dots(platform, problem.scheme) ? "integer" : "fp32");
    },
    kFused.bytes,
    [](const Platform&, const LinearProblem&, const Arithmetic&) { return kBf16LinearTolerance; }};

constexpr Kernel<AttentionProblem> kPaged = {
    "opencl_paged", kIsBuilt ? load_paged_attention : nullptr,
    [](const Platform& platform, const AttentionProblem& problem, const Arithmetic&) -> Refusal {
      if (Refusal refusal = needs_opencl(platform)) return refusal;
      if (problem.head_dim <= kWidestHead) return std::nullopt;
      return fmt::format("heads of {} channels are wider than {}", problem.head_dim, kWidestHead);
    },
    [](const Platform&, const AttentionProblem& problem, const Arithmetic& arithmetic) {
      return fmt::format("fp32 products, online softmax, {} KV", to_string(problem.kv_type(arithmetic)));
    },
    [](const Platform&, const AttentionProblem& problem, const Arithmetic& arithmetic) -> uint64_t {
      return problem.page_bytes(arithmetic, kOctet);
    },
    // The last bit of a key can tip its rounding.
    [](const Platform&, const AttentionProblem& problem, const Arithmetic& arithmetic) {
      return problem.kv_type(arithmetic) == Element::kF32 ? kFp32Tolerance : kBf16AttentionTolerance;
    }};

constexpr Kernel<AttentionProblem> kMatrixPaged = {
    "opencl_matrix_paged",
    kIsBuilt ? load_matrix_attention : nullptr,
    [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) -> Refusal {
      if (Refusal refusal = needs_opencl(platform)) return refusal;
      if (Refusal refusal = needs_matrix_unit(platform, arithmetic)) return refusal;
      if (problem.index.dim > 0) return "takes no block index";
      const int widest = matrix_instance(platform).widest_head;
      if (problem.head_dim <= widest) return std::nullopt;
      return fmt::format("heads of {} channels do not fit the registers beside {}", problem.head_dim,
                         matrix_instance(platform).instruction);
    },
    [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) {
      return fmt::format(
          "queries and weights rounded to bf16 for {}, fp32 products for one token, online softmax, {} KV",
          matrix_instance(platform).instruction, to_string(problem.kv_type(arithmetic)));
    },
    kPaged.bytes,
    kPaged.tolerance};

}  // namespace

KernelTable kernels() {
  return {{kMatrix, kFused},
          {kMatrixPaged, kPaged},
          {renamed(kMatrix, "opencl_matrix_moe"), renamed(kFused, "opencl_fused_moe")}};
}

}  // namespace nybble::opencl
