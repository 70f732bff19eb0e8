#include "ops/selection.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "ops/op_chain.h"

namespace nybble {
namespace {

constexpr std::string_view kAuto = "auto";
constexpr std::string_view kLinearFlag = "--linear-backend";
constexpr std::string_view kExpertsFlag = "--moe-backend";
constexpr std::string_view kAttentionFlag = "--attention-backend";

bool is_vllm_kernel(std::string_view name) {
  constexpr std::array<std::string_view, 21> kFamilies = {
      "aiter",  "b12x",       "conch",    "cpu_attn",   "cutlass",        "deep_gemm", "exllama",
      "fbgemm", "flash_attn", "flashmla", "flashinfer", "flex_attention", "humming",   "machete",
      "marlin", "rocm",       "torch",    "tree_attn",  "triton",         "xformers",  "xpu"};
  return std::ranges::any_of(kFamilies, [&](std::string_view family) {
    return name == family || name.starts_with(fmt::format("{}_", family));
  });
}

template <typename Problem>
std::vector<std::string> names_of(const std::vector<Kernel<Problem>>& kernels) {
  std::vector<std::string> names;
  names.reserve(kernels.size());
  for (const auto& kernel : kernels) names.emplace_back(kernel.name);
  return names;
}

bool holds(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::string resolve_name(std::string_view flag, std::string_view given, const std::vector<std::string>& known) {
  std::string name = ascii_lower(given);
  std::ranges::replace(name, '-', '_');
  if (name == kAuto || holds(known, name)) return name;
  if (!is_vllm_kernel(name)) fail("{} {} is unknown; use auto, {}", flag, given, join(known));
  notice("{} {} names one of vLLM's kernels; choosing automatically", flag, given);
  return std::string(kAuto);
}

template <typename Problem>
Selection select(const std::vector<Kernel<Problem>>& kernels, const Platform& platform, const Problem& problem,
                 const Arithmetic& arithmetic, std::string_view flag, std::string_view choice,
                 const std::vector<std::string>& disabled) {
  Selection selection;
  selection.forced = choice != kAuto;
  for (const Kernel<Problem>& kernel : kernels) {
    Refusal refusal = kernel.supports(platform, problem, arithmetic);
    if (!refusal && holds(disabled, kernel.name)) refusal = "disabled by NYBBLE_DISABLED_KERNELS";
    if (refusal && choice == kernel.name) fail("{} {} cannot run it: {}", flag, choice, *refusal);
    if (!refusal && selection.forced && choice != kernel.name) refusal = fmt::format("{} asks for {}", flag, choice);
    if (refusal) {
      selection.refused.push_back({std::string(kernel.name), *refusal});
      continue;
    }
    selection.kernel = kernel.name;
    selection.loader = kernel.load;
    selection.expands = kernel.expands;
    selection.description = kernel.describe(platform, problem, arithmetic);
    selection.bytes = kernel.bytes(platform, problem, arithmetic);
    selection.tolerance = kernel.tolerance(platform, problem, arithmetic);
    selection.folds_activations = kernel.folds_activations;
    selection.widens_kv = kernel.widens_kv;
    return selection;
  }
  fail("no kernel is left for it");
}

}  // namespace

Refusal unless_passed(SelfTest test, std::string_view instruction) {
  if (test == SelfTest::kPassed) return std::nullopt;
  return fmt::format("the self-test of {} {}", instruction,
                     test == SelfTest::kDisagreed ? "gave wrong sums" : "did not compile or run");
}

KernelOverrides resolve_overrides(const KernelTable& table, KernelOverrides overrides) {
  const std::vector<std::string> linear = names_of(table.linear);
  const std::vector<std::string> attention = names_of(table.attention);
  const std::vector<std::string> experts = names_of(table.experts);
  overrides.linear = resolve_name(kLinearFlag, overrides.linear, linear);
  overrides.attention = resolve_name(kAttentionFlag, overrides.attention, attention);
  overrides.moe = resolve_name(kExpertsFlag, overrides.moe, experts);
  for (std::string& name : overrides.disabled) {
    const std::string given = std::exchange(name, ascii_lower(name));
    if (name == kEmulation) fail("the emulation is the last resort and cannot be disabled");
    if (name == kPortable || name == kReference)
      fail("the {} kernels are the last resort and cannot be disabled", name);
    if (!holds(linear, name) && !holds(attention, name) && !holds(experts, name) && !holds(names_of(table.ops), name))
      notice("the disabled kernel {} is none of ours", given);
  }
  return overrides;
}

Selection select_linear(const KernelTable& table, const Platform& platform, const LinearProblem& problem,
                        const Arithmetic& arithmetic, const KernelOverrides& overrides) {
  Selection selection =
      select(table.linear, platform, problem, arithmetic, kLinearFlag, overrides.linear, overrides.disabled);
  selection.bytes += problem.scheme.transform.bytes();
  return selection;
}

Selection select_experts(const KernelTable& table, const Platform& platform, const LinearProblem& problem,
                         const Arithmetic& arithmetic, const KernelOverrides& overrides) {
  Selection selection =
      select(table.experts, platform, problem, arithmetic, kExpertsFlag, overrides.moe, overrides.disabled);
  selection.bytes += problem.scheme.transform.bytes();
  return selection;
}

Selection select_attention(const KernelTable& table, const Platform& platform, const AttentionProblem& problem,
                           const Arithmetic& arithmetic, const KernelOverrides& overrides) {
  return select(table.attention, platform, problem, arithmetic, kAttentionFlag, overrides.attention,
                overrides.disabled);
}

Selection select_op(const KernelTable& table, const Platform& platform, const OpProblem& problem,
                    const Arithmetic& arithmetic, const KernelOverrides& overrides) {
  const bool is_chain = dynamic_cast<const OpChain*>(problem.op.get()) != nullptr;
  std::vector<Kernel<OpProblem>> rows = table.ops;
  std::erase_if(rows, [&](const Kernel<OpProblem>& row) {
    if (row.name == kPortable) return platform.device == Device::kCpu || is_chain;
    return !row.op.empty() && row.op != problem.op->name();
  });
  return select(rows, platform, problem, arithmetic, "", kAuto, overrides.disabled);
}

}  // namespace nybble
