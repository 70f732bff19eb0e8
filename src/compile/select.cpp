#include "compile/select.h"

#include "backends/registry/registry.h"
#include "base/error.h"
#include "ops/op_chain.h"

namespace nybble {
namespace {

// A named kernel is meant for the blocks. Heads and routers are usually of another format, and would make most names
// an error. A table that is only looked up needs no kernel, and is kept in the emulation's plain layout.
KernelOverrides overrides_for(LinearSlot::Role role, KernelOverrides overrides) {
  if (role != LinearSlot::Role::kBlock && overrides.linear != kEmulation) overrides.linear = "auto";
  if (role == LinearSlot::Role::kEmbedding) overrides.linear = kEmulation;
  return overrides;
}

// Why the rows that would have taken an op with those after it did not, for `explain`.
std::vector<RefusedKernel> refusals_of_chains(const Model& model, size_t first, const Platform& platform,
                                              const Arithmetic& arithmetic, const KernelOverrides& overrides) {
  std::vector<RefusedKernel> refusals;
  std::vector<OpProblem> links = {model.ops[first].problem};
  const std::string start = fmt::format("{}+", links.front().op->name());
  if (std::ranges::none_of(kernel_table().ops, [&](const auto& row) { return row.op.starts_with(start); })) return {};
  for (size_t next = first + 1; next < model.ops.size() && model.ops[next].module == model.ops[first].module; ++next) {
    links.push_back(model.ops[next].problem);
    const Selection selection = select_op(kernel_table(), platform, OpChain::of(links), arithmetic, overrides);
    refusals.insert(refusals.begin(), selection.refused.begin(), selection.refused.end());
  }
  return refusals;
}

}  // namespace

ChainTest claimed_chains(const Platform& platform, const Arithmetic& arithmetic, const KernelOverrides& overrides) {
  return [&](const OpProblem& chain) {
    return select_op(kernel_table(), platform, chain, arithmetic, overrides).kernel != kReference;
  };
}

ExpansionTest offered_expansions(const Platform& platform, const Arithmetic& arithmetic,
                                 const KernelOverrides& overrides) {
  return [&](const AttentionProblem& problem, const MlaHead& head) {
    const MlaTest expands = select_attention(kernel_table(), platform, problem, arithmetic, overrides).expands;
    return expands != nullptr && !expands(platform, problem, head, arithmetic);
  };
}

void select_kernels(Model& model, const Platform& platform, const Arithmetic& arithmetic,
                    const KernelOverrides& overrides) {
  const KernelTable& table = kernel_table();
  const Platform host = model.uses_host ? detect_platform("cpu") : platform;
  std::string module;
  try {
    for (LinearSlot& slot : model.linears) {
      module = slot.modules.front();
      const auto select = slot.role == LinearSlot::Role::kExperts ? select_experts : select_linear;
      slot.selection =
          slot.offloaded
              ? select(table, host, slot.grouped.problem(), arithmetic, {.disabled = overrides.disabled})
              : select(table, platform, slot.grouped.problem(), arithmetic, overrides_for(slot.role, overrides));
      slot.selection.bytes *= slot.grouped.present().size();
    }
    for (AttentionSlot& slot : model.attentions) {
      module = slot.module;
      slot.selection = select_attention(table, platform, slot.layer.problem, arithmetic, overrides);
    }
    for (size_t index = 0; index < model.ops.size(); ++index) {
      OpSlot& slot = model.ops[index];
      module = slot.module;
      slot.selection = select_op(table, slot.offloaded ? host : platform, slot.problem, arithmetic, overrides);
      const std::vector<RefusedKernel> unfused = refusals_of_chains(model, index, platform, arithmetic, overrides);
      slot.selection.refused.insert(slot.selection.refused.begin(), unfused.begin(), unfused.end());
    }
  } catch (const Error& error) {
    fail("{}: {}", module, error.what());
  }
}

}  // namespace nybble
