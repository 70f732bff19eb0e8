#include <fmt/core.h>

#include "backends/opencl/backend.h"
#include "backends/opencl/limits.h"
#include "backends/opencl/loaders.h"
#include "backends/opencl/strips.h"

namespace nybble::opencl {
namespace {

constexpr bool kIsBuilt = NYBBLE_IS_BUILT;

Refusal needs_opencl(const Platform& platform) {
  if (platform.device == Device::kOpenCl) return std::nullopt;
  return "needs an OpenCL device";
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

}  // namespace

KernelTable kernels() { return {{kFused}, {kPaged}, {renamed(kFused, "opencl_fused_moe")}}; }

}  // namespace nybble::opencl
