#include "compile/select.h"

#include "backends/registry/registry.h"
#include "base/error.h"

namespace nybble {
namespace {

// A named kernel is meant for the blocks. Heads and routers are usually of another format, and would make most names
// an error. A table that is only looked up needs no kernel, and is kept in the emulation's plain layout.
KernelOverrides overrides_for(LinearSlot::Role role, KernelOverrides overrides) {
  if (role != LinearSlot::Role::kBlock && overrides.linear != kEmulation) overrides.linear = "auto";
  if (role == LinearSlot::Role::kEmbedding) overrides.linear = kEmulation;
  return overrides;
}

}  // namespace

void select_kernels(Model& model, const Platform& platform, const Arithmetic& arithmetic,
                    const KernelOverrides& overrides) {
  const KernelTable& table = kernel_table();
  const Platform host = model.offloaded_bytes > 0 ? detect_platform("cpu") : platform;
  std::string module;
  try {
    for (LinearSlot& slot : model.linears) {
      module = slot.modules.front();
      const auto select = slot.role == LinearSlot::Role::kExperts ? select_experts : select_linear;
      slot.selection =
          slot.offloaded
              ? select(table, host, slot.bank.problem(), arithmetic, {.disabled = overrides.disabled})
              : select(table, platform, slot.bank.problem(), arithmetic, overrides_for(slot.role, overrides));
      slot.selection.bytes *= slot.bank.present().size();
    }
    for (AttentionSlot& slot : model.attentions) {
      module = slot.module;
      slot.selection = select_attention(table, platform, slot.layer.problem, arithmetic, overrides);
    }
    for (OpSlot& slot : model.ops) {
      module = slot.module;
      slot.selection = select_op(table, slot.offloaded ? host : platform, slot.problem, arithmetic, overrides);
    }
  } catch (const Error& error) {
    fail("{}: {}", module, error.what());
  }
}

}  // namespace nybble
