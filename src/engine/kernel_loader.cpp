#include "engine/kernel_loader.h"

#include "base/progress.h"

namespace nybble {

void load_kernels(Model& model, Backend& backend, Backend* host, const KernelLoader& loader) {
  const auto backend_of = [&](const auto& slot) -> Backend& { return slot.offloaded ? *host : backend; };
  ProgressBar progress("Loading", 1);
  uint64_t total = 0;
  for (const LinearSlot& slot : model.linears) total += slot.selection.bytes;
  uint64_t loaded = 0;
  for (LinearSlot& slot : model.linears) {
    slot.kernel = loader.linear(backend_of(slot), slot);
    slot.kernel->tiles = slot.selection.tiles;
    slot.grouped.members = {};
    progress.update(loaded += slot.selection.bytes, model.placement.rank.leads() ? total : 0);
  }
  for (AttentionSlot& slot : model.attentions) {
    slot.kernel = loader.attention(backend, slot);
    // A kernel that the loader has wrapped keeps to the absorbed form.
    if (slot.expanded) slot.expander = dynamic_cast<ExpandingAttention*>(slot.kernel.get());
    if (slot.expander != nullptr) slot.expander->expand_prompts(*slot.expanded);
  }
  for (RouterSlot& slot : model.routers) slot.kernel = backend_of(slot).load_router(slot.routing);
  for (OpSlot& slot : model.ops) slot.kernel = loader.op(backend_of(slot), slot);
}

}  // namespace nybble
