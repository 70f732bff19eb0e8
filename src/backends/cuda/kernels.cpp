#include <fmt/core.h>

#include "backends/cuda/attention_layout.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/weight_layout.h"

namespace nybble::cuda {
namespace {

Objection needs_tensor_cores(const Platform& platform, const Arithmetic& arithmetic) {
  if (platform.device != Device::kCuda) return "needs an NVIDIA GPU";
  if (platform.compute_capability < 80)
    return fmt::format("needs sm_80 or later, not sm_{}", platform.compute_capability);
  if (arithmetic.float32) return "computes in bf16, and --dtype asks for float32";
  return std::nullopt;
}

constexpr Kernel<LinearProblem> kMma = {
    "cuda_mma",
    [](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) -> Objection {
      if (Objection objection = needs_tensor_cores(platform, arithmetic)) return objection;
      if (layout_for(problem.scheme.weights, problem.inputs)) return std::nullopt;
      return fmt::format("has no decoder for {}", to_string(problem.scheme.weights));
    },
    [](const Platform&, const LinearProblem& problem, const Arithmetic&) {
      return fmt::format("{}{}bf16 tensor cores, fp32 sums",
                         problem.scheme.weights.has_scales() ? "weights decoded in registers, " : "",
                         problem.scheme.activations ? "activations rounded as declared, " : "");
    },
    [](const Platform&, const LinearProblem& problem, const Arithmetic&) -> uint64_t {
      return layout_for(problem.scheme.weights, problem.inputs).value().bytes(problem.outputs);
    },
    [](const Platform&, const LinearProblem&, const Arithmetic&) { return kBf16LinearTolerance; }};

constexpr Kernel<AttentionProblem> kPaged = {
    "cuda_paged",
    [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) -> Objection {
      if (Objection objection = needs_tensor_cores(platform, arithmetic)) return objection;
      if (problem.head_dim % 2 != 0) return fmt::format("heads of {} channels are odd", problem.head_dim);
      if (problem.latent && (problem.kv_heads != 1 || problem.window != 0 || problem.index.dim != 0))
        return "takes a latent cache of one head, all of it seen";
      const int widest = problem.latent ? kWidestLatent : kWidestHead;
      if (problem.head_dim <= widest) return std::nullopt;
      return fmt::format("heads of {} channels are wider than {}", problem.head_dim, widest);
    },
    [](const Platform&, const AttentionProblem& problem, const Arithmetic& arithmetic) {
      return fmt::format("bf16 tensor cores, online softmax in fp32, {} KV", to_string(problem.kv_type(arithmetic)));
    },
    [](const Platform&, const AttentionProblem& problem, const Arithmetic&) -> uint64_t {
      return kv_page_bytes(problem, padded_head(problem)) + sizeof(uint16_t) * kPageTokens * padded_index(problem);
    },
    [](const Platform&, const AttentionProblem&, const Arithmetic&) { return kBf16AttentionTolerance; }};

}  // namespace

KernelTable kernels() { return {{kMma}, {kPaged}, {renamed(kMma, "cuda_mma_moe")}}; }

}  // namespace nybble::cuda
