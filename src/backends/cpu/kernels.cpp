// The CPU's rows of the kernel table: what each kernel accepts, why it refuses, and the memory that it takes.

#include "backends/cpu/kernels.h"

#include <algorithm>
#include <initializer_list>

#include "backends/cpu/backend.h"
#include "backends/cpu/delta_net.h"
#include "backends/cpu/op_kernels.h"
#include "backends/cpu/packing.h"
#include "base/error.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/kimi_delta_rule/kimi_delta_rule.h"
#include "ops/selective_scan/selective_scan.h"
#include "ops/sparse_gqa/sparse_gqa.h"

namespace nybble::cpu {
namespace {

using enum Element;

bool is_among(Element element, std::initializer_list<Element> elements) {
  return std::ranges::find(elements, element) != elements.end();
}

Refusal supports_platform(const Platform& platform) {
  if (platform.device != Device::kCpu) return fmt::format("runs on a CPU, not on {}", platform.name);
  if (find_simd(platform.simd) == nullptr) return fmt::format("needs SSE4 or NEON, which {} lacks", platform.name);
  return std::nullopt;
}

// What all linear kernels need. `step` is the number of inputs that the kernel takes under one scale.
Refusal supports_panels(const Platform& platform, const Scheme& scheme, std::initializer_list<Element> elements,
                        int step) {
  const WeightFormat& weights = scheme.weights;
  if (Refusal refusal = supports_platform(platform)) return refusal;
  if (!is_among(weights.element, elements)) return fmt::format("does not take {} weights", to_string(weights.element));
  if (weights.group % step != 0) {
    return fmt::format("weight groups of {} are not a multiple of {}", weights.group, step);
  }
  if (scheme.activations && scheme.activations->group % step != 0) {
    return fmt::format("activation groups of {} are not a multiple of {}", scheme.activations->group, step);
  }
  return std::nullopt;
}

// To a rounding of activations that the scheme does not declare.
Refusal supports_rounding(const Arithmetic& arithmetic, std::string_view type) {
  if (!arithmetic.float32 && arithmetic.may_approximate) return std::nullopt;
  return fmt::format("rounds activations to {}, which {} forbids", type,
                     arithmetic.float32 ? "--dtype float32" : "--activations none");
}

Refusal int8_supports(const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) {
  const Scheme& scheme = problem.scheme;
  const int step = bit_width(scheme.weights.element) == 4 ? kNvBlock : kBlockInputs;
  if (Refusal refusal = supports_panels(platform, scheme, {kE2M1, kE2M3, kE3M2, kInt4, kInt8}, step)) return refusal;
  if (scheme.activations) {
    if (scheme.activations->element == kInt8 && scheme.activations->has_zero_point()) {
      return "int8 activations less their zero point do not fit int8";
    }
    // E3M2 weights are multiplied in int16, which holds E3M2 activations too.
    const Element element = scheme.activations->element;
    if (element == kE3M2 ? scheme.weights.element == kE3M2 : integer_factor(element) != 0) return std::nullopt;
    return fmt::format("{} activations are not exact in int8", to_string(element));
  }
  return supports_rounding(arithmetic, "int8");
}

Refusal bf16_supports(const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) {
  const Scheme& scheme = problem.scheme;
  if (Refusal refusal =
          supports_panels(platform, scheme, {kBF16, kE2M1, kE2M3, kE3M2, kE4M3, kE5M2, kInt4}, kBlockInputs))
    return refusal;
  if (!find_simd(platform.simd)->bf16_dot) return fmt::format("needs avx512_bf16, not {}", platform.simd);
  if (!scheme.activations) return supports_rounding(arithmetic, "bf16");
  if (!scheme.weights.has_scales()) return "does not take bf16 weights with scaled activations";
  return std::nullopt;
}

Refusal amx_supports(const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic) {
  if (Refusal refusal = supports_platform(platform)) return refusal;
  if (!find_simd(platform.simd)->has_amx) return fmt::format("needs amx, not {}", platform.simd);
  if (Refusal refusal = bf16_supports(platform, problem, arithmetic)) return refusal;
  const Scheme& scheme = problem.scheme;
  const ActivationRounding rounding = scheme.activations.value_or(ActivationRounding{});
  const int chunk = amx_chunk_inputs(scheme.weights.element);
  if ((scheme.weights.group % chunk == 0 || (scheme.weights.is_mx() && scheme.weights.element != kInt4)) &&
      (rounding.group % chunk == 0 || is_power_of_two_rule(rounding.rule)))
    return std::nullopt;
  return fmt::format("needs MX blocks, or groups of a multiple of {} inputs", chunk);
}

Refusal float_supports(const Platform& platform, const LinearProblem& problem, const Arithmetic& /*arithmetic*/) {
  return supports_panels(platform, problem.scheme, {kF32, kF16, kBF16, kE2M1, kE2M3, kE3M2, kE4M3, kE5M2, kInt4, kInt8},
                         16);
}

uint64_t panel_bytes(const Platform& platform, const LinearProblem& problem, const Arithmetic& /*arithmetic*/) {
  return PanelLayout(problem, find_simd(platform.simd)->lanes).bytes();
}

template <auto kLoad, typename Layer>
auto load_with(Backend& backend, const Layer& layer) {
  return kLoad(context_of(backend), layer);
}

// The size that an op's kernel takes in whole vectors.
int vector_size(const OpProblem& problem) {
  const PortableOp& op = *problem.op;
  if (const auto* gqa = dynamic_cast<const SparseGqaOp*>(&op)) return gqa->head_dim;
  if (const auto* conv = dynamic_cast<const CausalConvOp*>(&op)) return conv->channels();
  if (const auto* scan = dynamic_cast<const SelectiveScanOp*>(&op)) return scan->shape.head_dim;
  if (const auto* kimi = dynamic_cast<const KimiDeltaRuleOp*>(&op)) return kimi->dim();
  return op.cached_columns() > 0 ? op.cached_columns() : problem.output.columns;
}

// With `kAnySize` the kernel handles the end of a row itself.
template <auto kLoad, bool kAnySize = false>
Kernel<OpProblem> op_row(std::string_view name, std::string_view op) {
  return {
      .name = name,
      .load = &load_with<kLoad, OpProblem>,
      .supports = [](const Platform& platform, const OpProblem& problem, const Arithmetic&) -> Refusal {
        if (Refusal refusal = supports_platform(platform)) return refusal;
        if (kAnySize || vector_size(problem) % kWidestLanes == 0) return std::nullopt;
        return fmt::format("takes multiples of {} channels, not {}", kWidestLanes, vector_size(problem));
      },
      .describe = [](const Platform& platform, const OpProblem&, const Arithmetic&) { return platform.simd + " fp32"; },
      .bytes = [](const Platform&, const OpProblem& problem, const Arithmetic&) -> uint64_t {
        return problem.op->state_bytes(kF32);
      },
      .tolerance = [](const Platform&, const OpProblem&, const Arithmetic&) { return kFp32Tolerance; },
      .op = op};
}

}  // namespace

KernelTable kernels() {
  const Kernel<LinearProblem> int8 = {"cpu_int8", &load_with<load_int8_linear, GroupedLinear>, int8_supports,
                                      [](const Platform& platform, const LinearProblem& problem, const Arithmetic&) {
                                        const std::optional<ActivationRounding>& declared = problem.scheme.activations;
                                        const char* exact =
                                            declared && declared->element == kE3M2 ? "exact in int16" : "exact in int8";
                                        return fmt::format("{} integer dot products, activations {}", platform.simd,
                                                           declared ? exact : "rounded to int8 in blocks of 32");
                                      },
                                      panel_bytes,
                                      // An outlier coarsens the steps of its whole block.
                                      [](const Platform&, const LinearProblem& problem, const Arithmetic&) {
                                        return problem.scheme.activations ? kFp32Tolerance : 0.04;
                                      }};
  const Kernel<LinearProblem> bf16 = {"cpu_bf16",
                                      &load_with<load_bf16_linear, GroupedLinear>,
                                      bf16_supports,
                                      [](const Platform& platform, const LinearProblem& problem, const Arithmetic&) {
                                        return fmt::format("{} dot products, activations {} bf16", platform.simd,
                                                           problem.scheme.activations ? "exact in" : "rounded to");
                                      },
                                      panel_bytes,
                                      [](const Platform&, const LinearProblem& problem, const Arithmetic&) {
                                        return problem.scheme.activations ? kFp32Tolerance : kBf16LinearTolerance;
                                      }};
  const Kernel<LinearProblem> amx = {
      "cpu_amx",
      &load_with<load_amx_linear, GroupedLinear>,
      amx_supports,
      [](const Platform&, const LinearProblem& problem, const Arithmetic&) {
        if (problem.scheme.activations) return std::string("AMX tiles, activations exact in bf16");
        return fmt::format("AMX tiles, activations rounded to bf16{}",
                           sums_whole_numbers_on_amx(problem.scheme) ? " and to 13 bits in blocks of 32" : "");
      },
      panel_bytes,
      bf16.tolerance};
  const Kernel<LinearProblem> floats = {
      "cpu_float",
      &load_with<load_float_linear, GroupedLinear>,
      float_supports,
      [](const Platform& platform, const LinearProblem&, const Arithmetic&) {
        return fmt::format("{} fp32 products and sums", platform.simd);
      },
      panel_bytes,
      [](const Platform&, const LinearProblem&, const Arithmetic&) { return kFp32Tolerance; }};
  const Kernel<AttentionProblem> paged = {
      "cpu_paged", &load_with<load_paged_attention, AttentionLayer>,
      [](const Platform& platform, const AttentionProblem&, const Arithmetic&) { return supports_platform(platform); },
      [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) {
        const bool on_amx = attends_on_amx(*find_simd(platform.simd), problem, arithmetic);
        return fmt::format("{} {} tiles, {} KV", platform.simd, on_amx ? "bf16" : "fp32",
                           to_string(problem.kv_type(arithmetic)));
      },
      [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) {
        const uint64_t value_bytes = bit_width(problem.kv_type(arithmetic)) / 8;
        const uint64_t index_bytes = bit_width(AttentionProblem::index_type(arithmetic)) / 8;
        return value_bytes * problem.kv_heads * page_values(problem, find_simd(platform.simd)->lanes) +
               index_bytes * kPageTokens * problem.index.dim;
      },
      // The last bit of a key can tip its rounding.
      [](const Platform& platform, const AttentionProblem& problem, const Arithmetic& arithmetic) {
        if (attends_on_amx(*find_simd(platform.simd), problem, arithmetic)) return kBf16AttentionTolerance;
        return problem.kv_type(arithmetic) == Element::kF32 ? kFp32Tolerance : 0.01;
      }};
  const Kernel<OpProblem> delta_net = {
      .name = "cpu_delta_net",
      .load = &load_with<load_delta_net, OpProblem>,
      .supports =
          [](const Platform& platform, const OpProblem& problem, const Arithmetic&) {
            const Refusal refusal = supports_platform(platform);
            return refusal ? refusal : DeltaNet(problem).mismatch(false);
          },
      .describe = [](const Platform& platform, const OpProblem&,
                     const Arithmetic&) { return fmt::format("{} fp32, one token at a time", platform.simd); },
      .bytes = [](const Platform&, const OpProblem& problem, const Arithmetic&) -> uint64_t {
        return sizeof(float) * DeltaLayout(DeltaNet(problem)).slot_floats;
      },
      .tolerance = [](const Platform&, const OpProblem&, const Arithmetic&) { return kFp32Tolerance; },
      .op = DeltaNet::kChain};
  return {{amx, int8, bf16, floats},
          {paged},
          {renamed(amx, "cpu_amx_moe"), renamed(int8, "cpu_int8_moe"), renamed(bf16, "cpu_bf16_moe"),
           renamed(floats, "cpu_float_moe")},
          {delta_net, op_row<load_recurrence>("cpu_causal_conv", "causal_conv"),
           op_row<load_recurrence>("cpu_selective_scan", "selective_scan"),
           op_row<load_recurrence>("cpu_kimi_delta_rule", "kimi_delta_rule"),
           op_row<load_elementwise, true>("cpu_squared_relu", "squared_relu"),
           op_row<load_elementwise>("cpu_gated_read", "gated_read"), op_row<load_elementwise, true>("cpu_gelu", "gelu"),
           op_row<load_lora, true>("cpu_lora_shrink", "lora_shrink"),
           op_row<load_lora, true>("cpu_lora_expand", "lora_expand"),
           op_row<load_sparse_attention>("cpu_indexer", "indexer"),
           op_row<load_sparse_attention>("cpu_sparse_mla", "sparse_mla"),
           op_row<load_sparse_attention>("cpu_sparse_gqa", "sparse_gqa")}};
}

}  // namespace nybble::cpu
