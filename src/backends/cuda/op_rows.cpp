#include "backends/cuda/op_rows.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/loaders.h"
#include "backends/cuda/lora_limits.h"
#include "backends/cuda/norm_limits.h"
#include "backends/cuda/op_limits.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"
#include "ops/indexer/indexer.h"
#include "ops/kimi_delta_rule/kimi_delta_rule.h"
#include "ops/lora.h"
#include "ops/op_chain.h"
#include "ops/rms_norm/rms_norm.h"
#include "ops/rotary/rotary.h"
#include "ops/selective_scan/selective_scan.h"
#include "ops/sparse_gqa/sparse_gqa.h"
#include "ops/sparse_mla/sparse_mla.h"

namespace nybble::cuda {
namespace {

constexpr bool kHasOpKernels = NYBBLE_IS_BUILT;
constexpr double kBf16OutputTolerance = 0x1p-8;

// Whether a kernel takes an op's shapes, on a platform that it runs on.
using ShapeTest = Refusal (*)(const OpProblem&);

template <ShapeTest kTakes, bool kNeedsHopper = false>
Refusal on_cuda(const Platform& platform, const OpProblem& problem, const Arithmetic& /*arithmetic*/) {
  if (platform.device != Device::kCuda) return "needs an NVIDIA GPU";
  if (kNeedsHopper && platform.compute_capability != 90)
    return fmt::format("needs sm_90, not sm_{}", platform.compute_capability);
  return kTakes(problem);
}

uint64_t page_bytes(const Platform& /*platform*/, const OpProblem& problem, const Arithmetic& /*arithmetic*/) {
  return problem.op->state_bytes(Element::kBF16);
}

Refusal takes_turn(const RotaryOp& rotary, int head_dim) {
  if (rotary.interleaved && rotary.head_dim == head_dim && rotary.first_channel % 2 == 0 && rotary.pairs() > 0 &&
      rotary.pairs() <= kMaxTurnedPairs)
    return std::nullopt;
  return fmt::format("takes RoPE of up to {} pairs of neighbours in each head", kMaxTurnedPairs);
}

Refusal takes_sparse_mla(const OpProblem& problem) {
  const auto& op = op_of<SparseMlaOp>(problem);
  if (op.head_dim != kPlainLatent && op.head_dim != kLatentWithRope)
    return fmt::format("takes a latent cache of {} or {}", kPlainLatent, kLatentWithRope);
  const auto between = std::span(problem.inputs).subspan(1, problem.inputs.size() - 2);
  if (problem.inputs.front().is_fp32 || problem.inputs.back().is_fp32 || problem.output.is_fp32 != op.is_unfinished ||
      !std::ranges::all_of(between, &OperandShape::is_fp32))
    return "takes lists and unfinished outputs in fp32, and all else in bf16";
  if (links_of(problem).size() == 1) return std::nullopt;
  if (op.is_unfinished) return "turns no unfinished output";
  return takes_turn(op_of<RotaryOp>(problem, 1), op.head_dim);
}

constexpr Kernel<OpProblem> kSparseMla = {
    .name = "cuda_sparse_mla",
    .load = kHasOpKernels ? load_sparse_mla : nullptr,
    .supports = on_cuda<takes_sparse_mla, true>,
    .describe = [](const Platform&, const OpProblem&,
                   const Arithmetic&) { return std::string("bf16 tensor cores, online softmax in fp32"); },
    .bytes = page_bytes,
    .tolerance = [](const Platform&, const OpProblem&, const Arithmetic&) { return kBf16AttentionTolerance; },
    .op = "sparse_mla"};

Refusal takes_sparse_gqa(const OpProblem& problem) {
  if (op_of<SparseGqaOp>(problem).head_dim != kSparseGqaDim)
    return fmt::format("takes heads of {} channels", kSparseGqaDim);
  if (problem.inputs[0].is_fp32 || !problem.inputs[1].is_fp32 || problem.inputs[2].is_fp32 || problem.output.is_fp32)
    return "takes a list in fp32, and all else in bf16";
  return std::nullopt;
}

constexpr Kernel<OpProblem> kSparseGqa = {.name = "cuda_sparse_gqa",
                                          .load = kHasOpKernels ? load_sparse_gqa : nullptr,
                                          .supports = on_cuda<takes_sparse_gqa, true>,
                                          .describe = kSparseMla.describe,
                                          .bytes = page_bytes,
                                          .tolerance = kSparseMla.tolerance,
                                          .op = "sparse_gqa"};

Refusal takes_indexer(const OpProblem& problem) {
  if (op_of<IndexerOp>(problem).dim != kIndexDim || problem.inputs[1].columns > kMaxIndexHeads)
    return fmt::format("takes up to {} heads of {} channels", kMaxIndexHeads, kIndexDim);
  if (problem.inputs[0].is_fp32 || problem.inputs[2].is_fp32) return "takes queries and keys in bf16";
  return std::nullopt;
}

constexpr Kernel<OpProblem> kIndexer = {
    .name = "cuda_indexer",
    .load = kHasOpKernels ? load_indexer : nullptr,
    .supports = on_cuda<takes_indexer>,
    .describe = [](const Platform&, const OpProblem&,
                   const Arithmetic&) { return std::string("bf16 tensor cores, fp32 scores, a radix search"); },
    .bytes = page_bytes,
    .tolerance = [](const Platform&, const OpProblem&, const Arithmetic&) { return kFp32Tolerance; },
    .op = "indexer"};

Refusal takes_head_norm(const OpProblem& problem) {
  const int links = static_cast<int>(links_of(problem).size());
  const auto& norm = op_of<RmsNormOp>(problem, links - 2);
  if (norm.size() % 8 != 0 || norm.size() > kMaxNormedHead)
    return fmt::format("takes heads of up to {} channels, a multiple of 8", kMaxNormedHead);
  if (links_of(problem)[links - 2].inputs.size() > 1) return "takes no SiLU gate";
  if (problem.output.is_fp32) return "writes bf16";
  if (links_of(problem).back().op->name() == "sigmoid_gate")
    return std::ranges::any_of(problem.inputs, &OperandShape::is_fp32) ? Refusal("takes inputs in bf16") : std::nullopt;
  if (links > 2 && (problem.inputs[0].is_fp32 || problem.output.columns != norm.size()))
    return "pools one head, from bf16";
  return takes_turn(op_of<RotaryOp>(problem, links - 1), norm.size());
}

constexpr Kernel<OpProblem> kHeadNorm = {
    .name = "cuda_head_norm",
    .load = kHasOpKernels ? load_head_norm : nullptr,
    .supports = on_cuda<takes_head_norm>,
    .describe = [](const Platform&, const OpProblem&, const Arithmetic&) { return std::string("one pass, in fp32"); },
    .bytes = page_bytes,
    .tolerance = [](const Platform&, const OpProblem&, const Arithmetic&) { return kBf16OutputTolerance; },
    .op = "rms_norm+rotary"};

// The size of its groups, or 0 unless they are whole and all alike.
int size_of_groups(const GroupedRmsNormOp& norm) {
  const int size = norm.groups.front().columns;
  const auto is_like_first = [&](const GroupedRmsNormOp::Group& group) {
    return group.columns == size && group.mean_factor == GroupedRmsNormOp::Group{size}.mean_factor;
  };
  return norm.stage == GroupedRmsNormOp::Stage::kWhole && std::ranges::all_of(norm.groups, is_like_first) ? size : 0;
}

Refusal takes_grouped_norm(const OpProblem& problem) {
  const int size = size_of_groups(op_of<GroupedRmsNormOp>(problem));
  if (size == 0 || size % 8 != 0 || size > kMaxNormedHead)
    return fmt::format("takes whole groups of one size, a multiple of 8 up to {}", kMaxNormedHead);
  return problem.output.is_fp32 ? Refusal("writes bf16") : std::nullopt;
}

constexpr Kernel<OpProblem> kGroupedNorm = {.name = kHeadNorm.name,
                                            .load = kHeadNorm.load,
                                            .supports = on_cuda<takes_grouped_norm>,
                                            .describe = kHeadNorm.describe,
                                            .bytes = page_bytes,
                                            .tolerance = kHeadNorm.tolerance,
                                            .op = "grouped_rms_norm"};

Refusal takes_long_groups(const OpProblem& problem) {
  const int size = size_of_groups(op_of<GroupedRmsNormOp>(problem));
  if (size > 0 && size <= kMaxNormSize) return std::nullopt;
  return fmt::format("takes whole groups of one size, up to {}", kMaxNormSize);
}

constexpr Kernel<OpProblem> kLongGroupedNorm = {.name = "cuda_rms_norm",
                                                .load = kHasOpKernels ? load_rms_norm : nullptr,
                                                .supports = on_cuda<takes_long_groups>,
                                                .describe = kHeadNorm.describe,
                                                .bytes = page_bytes,
                                                .tolerance = tolerance_of_output,
                                                .op = kGroupedNorm.op};

Refusal takes_units(const OpProblem& problem) {
  if (op_of<CausalConvOp>(problem).taps != kUnitTaps) return fmt::format("takes a convolution of {} taps", kUnitTaps);
  if (std::ranges::any_of(problem.inputs, &OperandShape::is_fp32)) return "takes inputs in bf16";
  return std::nullopt;
}

uint64_t bytes_of_units(const Platform& /*platform*/, const OpProblem& problem, const Arithmetic& /*arithmetic*/) {
  return sizeof(float) * kUnitFloats * (problem.output.columns / kUnitValues);
}

Refusal takes_mamba(const OpProblem& problem) {
  const ScanShape& shape = op_of<SelectiveScanOp>(problem, 1).shape;
  if (shape.state_dim != kUnitKeys || shape.head_dim % kUnitValues != 0)
    return fmt::format("takes a state of {} and heads of a multiple of {} channels", kUnitKeys, kUnitValues);
  if (!problem.output.is_fp32) return "writes fp32";
  return takes_units(problem);
}

constexpr Kernel<OpProblem> kMamba = {
    .name = "cuda_mamba",
    .load = kHasOpKernels ? load_mamba : nullptr,
    .supports = on_cuda<takes_mamba>,
    .describe = [](const Platform&, const OpProblem&, const Arithmetic& arithmetic) -> std::string {
      return arithmetic.batch_invariant ? "fp32, one token at a time"
                                        : "fp32 state; prompts in chunks on bf16 tensor cores, single tokens in fp32";
    },
    .bytes = bytes_of_units,
    .tolerance =
        [](const Platform&, const OpProblem&, const Arithmetic& arithmetic) {
          return arithmetic.batch_invariant ? kFp32Tolerance : kBf16AttentionTolerance;
        },
    .op = "causal_conv+selective_scan"};

Refusal takes_kimi_delta(const OpProblem& problem) {
  if (op_of<KimiDeltaRuleOp>(problem, 1).dim() != kUnitKeys)
    return fmt::format("takes heads of {} channels", kUnitKeys);
  if (op_of<KimiDeltaRuleOp>(problem, 1).least < kLeastKimiDecay)
    return fmt::format("takes a gate_lower_bound of {} or more", kLeastKimiDecay);
  if (problem.output.is_fp32) return "writes bf16";
  return takes_units(problem);
}

constexpr Kernel<OpProblem> kKimiDelta = {.name = "cuda_kimi_delta",
                                          .load = kHasOpKernels ? load_kimi_delta : nullptr,
                                          .supports = on_cuda<takes_kimi_delta>,
                                          .describe = kMamba.describe,
                                          .bytes = bytes_of_units,
                                          .tolerance =
                                              [](const Platform&, const OpProblem&, const Arithmetic& arithmetic) {
                                                return arithmetic.batch_invariant ? kBf16OutputTolerance
                                                                                  : kBf16AttentionTolerance;
                                              },
                                          .op = "causal_conv+kimi_delta_rule"};

Refusal takes_hyper_write(const OpProblem& problem) {
  if (problem.inputs[0].columns % 4 != 0) return "takes streams of a multiple of 4 channels";
  if (problem.output.is_fp32 && std::ranges::all_of(problem.inputs, &OperandShape::is_fp32)) return std::nullopt;
  return "takes operands in fp32";
}

constexpr Kernel<OpProblem> kHyperWrite = {.name = "cuda_hyper_write",
                                           .load = kHasOpKernels ? load_hyper_write : nullptr,
                                           .supports = on_cuda<takes_hyper_write>,
                                           .describe = kHeadNorm.describe,
                                           .bytes = page_bytes,
                                           .tolerance = kIndexer.tolerance,
                                           .op = "hyper_write"};

Refusal takes_streams(const OpProblem& problem) {
  if (problem.inputs.size() == 1) return "takes no plain mean";
  if (std::min(problem.inputs[0].columns, problem.output.columns) % 8 == 0) return std::nullopt;
  return "takes streams of a multiple of 8 channels";
}

constexpr Kernel<OpProblem> kStreamOps = {.name = "cuda_streams",
                                          .load = kHasOpKernels ? load_streams : nullptr,
                                          .supports = on_cuda<takes_streams>,
                                          .describe = kHeadNorm.describe,
                                          .bytes = page_bytes,
                                          .tolerance = tolerance_of_output,
                                          .op = "hyper_read"};

Refusal takes_softplus_choice(const OpProblem& problem) {
  if (problem.inputs.size() > 1) return "takes no list of experts";
  if (problem.inputs[0].is_fp32 && problem.output.is_fp32) return std::nullopt;
  return "takes operands in fp32";
}

constexpr Kernel<OpProblem> kSoftplusChoice = {.name = "cuda_softplus_choice",
                                               .load = kHasOpKernels ? load_softplus_choice : nullptr,
                                               .supports = on_cuda<takes_softplus_choice>,
                                               .describe = kHeadNorm.describe,
                                               .bytes = page_bytes,
                                               .tolerance = kIndexer.tolerance,
                                               .op = "softplus_choice"};

Refusal takes_squared_relu(const OpProblem& problem) {
  if (problem.output.columns % 8 == 0 && !problem.inputs[0].is_fp32 && !problem.output.is_fp32) return std::nullopt;
  return "takes a multiple of 8 values in bf16";
}

constexpr Kernel<OpProblem> kSquaredRelu = {
    .name = "cuda_squared_relu",
    .load = kHasOpKernels ? load_squared_relu : nullptr,
    .supports = on_cuda<takes_squared_relu>,
    .describe = [](const Platform&, const OpProblem&, const Arithmetic&) { return std::string("one pass, in bf16"); },
    .bytes = page_bytes,
    .tolerance = kHeadNorm.tolerance,
    .op = "squared_relu"};

Refusal takes_lora_shrink(const OpProblem& problem) {
  return problem.inputs[0].columns % 8 == 0 ? std::nullopt : Refusal("takes a multiple of 8 inputs");
}

constexpr Kernel<OpProblem> kLoraShrink = {
    .name = "cuda_lora",
    .load = kHasOpKernels ? load_lora : nullptr,
    .supports = on_cuda<takes_lora_shrink>,
    .describe = [](const Platform&, const OpProblem&,
                   const Arithmetic&) { return std::string("bf16 tensor cores, an fp32 value as two terms"); },
    .bytes = page_bytes,
    .tolerance = tolerance_of_output,
    .op = "lora_shrink"};

Refusal takes_lora_expand(const OpProblem& problem) {
  const std::vector<LoraLayer::Target>& parts = op_of<LoraOp>(problem).layer->parts;
  const auto has_whole_runs = [](int columns) { return columns % kLoraRunColumns == 0; };
  if (std::ssize(parts) > kMaxLoraParts || !has_whole_runs(problem.output.columns) ||
      !std::ranges::all_of(parts, has_whole_runs, &LoraLayer::Target::outputs))
    return fmt::format("takes up to {} parts, each of a multiple of {} outputs", kMaxLoraParts, kLoraRunColumns);
  if (problem.inputs.size() > 2 && (problem.inputs[1].is_fp32 || problem.output.is_fp32)) return "gates in bf16";
  return std::nullopt;
}

constexpr Kernel<OpProblem> kLoraExpand = {.name = kLoraShrink.name,
                                           .load = kLoraShrink.load,
                                           .supports = on_cuda<takes_lora_expand>,
                                           .describe = kLoraShrink.describe,
                                           .bytes = page_bytes,
                                           .tolerance = tolerance_of_output,
                                           .op = "lora_expand"};

}  // namespace

double tolerance_of_output(const Platform& /*platform*/, const OpProblem& problem, const Arithmetic& /*arithmetic*/) {
  return problem.output.is_fp32 ? kFp32Tolerance : kBf16OutputTolerance;
}

std::vector<Kernel<OpProblem>> with_op_rows(std::vector<Kernel<OpProblem>> rows) {
  rows.insert(
      rows.end(),
      {kSparseMla, claiming(kSparseMla, "sparse_mla+rotary"), kSparseGqa, kIndexer, kHeadNorm,
       claiming(kHeadNorm, "gated_pool+rms_norm+rotary"), claiming(kHeadNorm, "rms_norm+sigmoid_gate"), kGroupedNorm,
       kLongGroupedNorm, kMamba, kKimiDelta, kHyperWrite, kStreamOps, claiming(kStreamOps, "gated_read"),
       claiming(kStreamOps, "gated_write"), kSoftplusChoice, kSquaredRelu, kLoraShrink, kLoraExpand});
  return rows;
}

}  // namespace nybble::cuda
