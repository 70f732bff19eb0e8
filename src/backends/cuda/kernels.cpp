#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/delta_net_layout.h"
#include "backends/cuda/expanded_mla_layout.h"
#include "backends/cuda/loaders.h"
#include "backends/cuda/norm_limits.h"
#include "backends/cuda/op_rows.h"
#include "backends/cuda/weight_layout.h"
#include "backends/cuda/wide_heads.h"
#include "ops/delta_net.h"
#include "ops/expanded_mla.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble::cuda {
namespace {

constexpr bool kIsBuilt = NYBBLE_IS_BUILT;

Refusal needs_tensor_cores(const Platform& platform, const Arithmetic& arithmetic) {
  if (platform.device != Device::kCuda) return "needs an NVIDIA GPU";
  if (platform.compute_capability < 80)
    return fmt::format("needs sm_80 or later, not sm_{}", platform.compute_capability);
  if (arithmetic.float32) return "computes in bf16, and --dtype asks for float32";
  return std::nullopt;
}

Refusal needs_hopper(const Platform& platform) {
  if (platform.device != Device::kCuda || platform.compute_capability == 90) return std::nullopt;
  return fmt::format("needs sm_90, not sm_{}", platform.compute_capability);
}

Refusal needs_decoder(const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) {
  if (Refusal refusal = needs_tensor_cores(platform, arithmetic)) return refusal;
  if (layout_for(problem.scheme.weights, problem.inputs)) return std::nullopt;
  return fmt::format("has no decoder for {}", to_string(problem.scheme.weights));
}

// What repack.cpp stores with fewer bits than the checkpoint has. A scale for a whole row stays in fp32.
std::string describe_storage(const LinearProblem& problem) {
  const WeightFormat& format = problem.scheme.weights;
  const Element stored = format.has_scales() ? format.scale : format.element;
  if (stored != Element::kF16 && stored != Element::kF32) return "";
  if (format.has_scales() && format.groups(problem.inputs) == 1) return "";
  return fmt::format("{} {} rounded to bf16, ", to_string(stored), format.has_scales() ? "scales" : "weights");
}

std::string describe_gemm(const Platform& /*platform*/, const LinearProblem& problem,
                          const Arithmetic& /*arithmetic*/) {
  return fmt::format("{}{}{}bf16 tensor cores, fp32 sums", describe_storage(problem),
                     problem.scheme.weights.has_scales() ? "weights decoded in registers, " : "",
                     problem.scheme.activations ? "activations rounded as declared, " : "");
}

constexpr Kernel<LinearProblem> kMma = {
    "cuda_mma",
    kIsBuilt ? load_mma_linear : nullptr,
    needs_decoder,
    describe_gemm,
    [](const Platform&, const LinearProblem& problem, const Arithmetic&) -> uint64_t {
      return layout_for(problem.scheme.weights, problem.inputs).value().bytes(problem.outputs);
    },
    [](const Platform&, const LinearProblem&, const Arithmetic&) { return kBf16LinearTolerance; }};

template <NarrowMma kForm>
constexpr Kernel<LinearProblem> narrow_mma_row(std::string_view name, LinearLoader load) {
  return {name,
          load,
          [](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) -> Refusal {
            constexpr bool kIsFp8 = kForm == NarrowMma::kFp8;
            if (Refusal refusal = needs_decoder(platform, problem, arithmetic)) return refusal;
            if (!has_narrow_mma(platform.compute_capability, kForm))
              return fmt::format("needs {}sm_120, not sm_{}", kIsFp8 ? "sm_89 or " : "", platform.compute_capability);
            if (!narrow_input(kForm, problem.scheme, problem.inputs)) {
              return kIsFp8 ? "needs E4M3 weights and activations, with a scale for each row or each 128 inputs"
                            : "needs NVFP4 weights and activations, or MX ones other than E5M2";
            }
            return unless_passed(kIsFp8 ? platform.fp8_mma_test : platform.scaled_mma_test, to_string(kForm));
          },
          [](const Platform&, const LinearProblem& problem, const Arithmetic&) {
            return fmt::format("{}activations rounded as declared, {}, bf16 tensor cores for a few rows, fp32 sums",
                               describe_storage(problem), to_string(kForm));
          },
          kMma.bytes,
          kMma.tolerance};
}

constexpr auto kFp8Mma = narrow_mma_row<NarrowMma::kFp8>("cuda_mma_fp8", kIsBuilt ? load_fp8_mma_linear : nullptr);
constexpr auto kScaledMma =
    narrow_mma_row<NarrowMma::kScaled>("cuda_mma_scaled", kIsBuilt ? load_scaled_mma_linear : nullptr);

constexpr Kernel<LinearProblem> kWgmma = {
    "cuda_wgmma",
    kIsBuilt ? load_wgmma_linear : nullptr,
    [](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) -> Refusal {
      if (Refusal refusal = needs_hopper(platform)) return refusal;
      return needs_decoder(platform, problem, arithmetic);
    },
    [](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) {
      if (!fits_fp8_gemm(problem.scheme, problem.inputs)) return describe_gemm(platform, problem, arithmetic);
      return fmt::format("{}activations rounded as declared, {} tensor cores{}, bf16 ones for a few rows, fp32 sums",
                         describe_storage(problem), is_integer(problem.scheme.weights.element) ? "int8" : "FP8",
                         problem.scheme.weights.is_mx() ? " if the weights' scales fold exactly" : "");
    },
    kMma.bytes,
    kMma.tolerance,
    nullptr,
    true};

Refusal expands_mla(const Platform& platform, const AttentionProblem& problem, const MlaHead& head,
                    const Arithmetic& arithmetic) {
  if (Refusal refusal = needs_hopper(platform)) return refusal;
  if (arithmetic.batch_invariant) return "rounds otherwise than a decode step, and --batch-invariant is set";
  if (problem.head_dim == kWidestLatent && head.rotary == kMlaRotary && head.plain == kMlaPlain &&
      head.value == kMlaValue)
    return std::nullopt;
  return fmt::format("takes a latent cache of {}, keys of {} + {} and values of {}", kWidestLatent, kMlaPlain,
                     kMlaRotary, kMlaValue);
}

constexpr Kernel<AttentionProblem> kPaged = {
    "cuda_paged",
    kIsBuilt ? load_mma_attention : nullptr,
    [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) -> Refusal {
      if (Refusal refusal = needs_tensor_cores(platform, arithmetic)) return refusal;
      if (problem.head_dim % 2 != 0) return fmt::format("heads of {} channels are odd", problem.head_dim);
      if (problem.latent && (problem.kv_heads != 1 || problem.window != 0 || problem.index.dim != 0))
        return "takes a latent cache of one head, all of it seen";
      const int widest =
          problem.latent ? kWidestLatent : (problem.index.dim > 0 || problem.both_ways ? kWidestHead : kWideHead);
      if (problem.head_dim <= widest) return std::nullopt;
      return fmt::format("heads of {} channels are wider than {}", problem.head_dim, widest);
    },
    [](const Platform&, const AttentionProblem& problem, const Arithmetic& arithmetic) {
      return fmt::format("bf16 tensor cores, online softmax in fp32, {} KV", to_string(problem.kv_type(arithmetic)));
    },
    [](const Platform&, const AttentionProblem& problem, const Arithmetic&) -> uint64_t {
      return kv_page_bytes(problem, cached_channels(problem)) + sizeof(uint16_t) * kPageTokens * padded_index(problem);
    },
    [](const Platform&, const AttentionProblem&, const Arithmetic&) { return kBf16AttentionTolerance; },
    expands_mla};

constexpr Kernel<AttentionProblem> kWgmmaPaged = {
    "cuda_wgmma_paged",
    kIsBuilt ? load_wgmma_attention : nullptr,
    [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) -> Refusal {
      if (Refusal refusal = needs_hopper(platform)) return refusal;
      if (Refusal refusal = kPaged.supports(platform, problem, arithmetic)) return refusal;
      if (problem.fp8 && (problem.latent || problem.index.dim > 0))
        return "takes a latent cache, or one with an index, only in bf16";
      if (arithmetic.batch_invariant && !problem.latent && (problem.fp8 || problem.head_dim > 128))
        return "takes only a bf16 cache and heads of up to 128 channels under --batch-invariant";
      if (problem.index.dim > 0 && (problem.index.block != kRunKeys || padded_head(problem) != 128))
        return "takes an index only for blocks of 128 keys and heads of 128 channels";
      if (problem.latent && padded_head(problem) == kWidestLatent) return std::nullopt;
      if (problem.latent) return fmt::format("takes a latent cache of {}, not {}", kWidestLatent, problem.head_dim);
      if (problem.head_dim <= kWidestHead) return std::nullopt;
      return fmt::format("heads of {} channels are wider than {}", problem.head_dim, kWidestHead);
    },
    kPaged.describe,
    kPaged.bytes,
    kPaged.tolerance,
    expands_mla,
    false,
    true};

constexpr Kernel<OpProblem> kDeltaNet = {
    .name = "cuda_delta_net",
    .load = kIsBuilt ? load_delta_net : nullptr,
    .supports = [](const Platform& platform, const OpProblem& problem, const Arithmetic& arithmetic) -> Refusal {
      if (Refusal refusal = needs_tensor_cores(platform, arithmetic)) return refusal;
      const DeltaNet net(problem);
      if (net.rule.heads.key_dim != kDeltaDim || net.rule.heads.value_dim != kDeltaDim || net.conv.taps != kDeltaTaps)
        return fmt::format("takes heads of {} channels and a convolution of {} taps", kDeltaDim, kDeltaTaps);
      if (problem.output.is_fp32 || std::ranges::any_of(problem.inputs, &OperandShape::is_fp32))
        return "takes bf16 operands";
      return net.mismatch();
    },
    .describe = [](const Platform&, const OpProblem&, const Arithmetic& arithmetic) -> std::string {
      return arithmetic.batch_invariant ? "fp32, one token at a time"
                                        : "fp32 state; prompts in chunks on bf16 tensor cores, single tokens in fp32";
    },
    .bytes = [](const Platform&, const OpProblem& problem, const Arithmetic&) -> uint64_t {
      return sizeof(float) * kDeltaHeadFloats * DeltaNet(problem).rule.heads.value_heads;
    },
    .tolerance =
        [](const Platform&, const OpProblem&, const Arithmetic& arithmetic) {
          return arithmetic.batch_invariant ? 0x1p-8 : kBf16AttentionTolerance;
        },
    .op = DeltaNet::kChain};

constexpr Kernel<OpProblem> kNorm = {
    .name = "cuda_rms_norm",
    .load = kIsBuilt ? load_rms_norm : nullptr,
    .supports = [](const Platform& platform, const OpProblem& problem, const Arithmetic&) -> Refusal {
      if (platform.device != Device::kCuda) return "needs an NVIDIA GPU";
      if (problem.inputs.size() > 1) return "takes no gate";
      if (dynamic_cast<const RmsNormOp&>(*problem.op).size() <= kMaxNormSize) return std::nullopt;
      return fmt::format("takes runs of up to {} values", kMaxNormSize);
    },
    .describe = [](const Platform&, const OpProblem&, const Arithmetic&) { return std::string("one pass, in fp32"); },
    .bytes = [](const Platform&, const OpProblem&, const Arithmetic&) -> uint64_t { return 0; },
    .tolerance = tolerance_of_output,
    .op = "rms_norm"};

}  // namespace

KernelTable kernels() {
  return {{kWgmma, kScaledMma, kFp8Mma, kMma},
          {kWgmmaPaged, kPaged},
          {renamed(kWgmma, "cuda_wgmma_moe"), renamed(kScaledMma, "cuda_mma_scaled_moe"),
           renamed(kFp8Mma, "cuda_mma_fp8_moe"), renamed(kMma, "cuda_mma_moe")},
          with_op_rows({kDeltaNet, claiming(kDeltaNet, DeltaNet::kChainWithSigmoid), kNorm})};
}

}  // namespace nybble::cuda
