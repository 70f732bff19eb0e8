#include "engine/kernel_loader.h"

#include "base/progress.h"

namespace nybble {

void load_kernels(Model& model, Backend& backend, const KernelLoader& loader) {
  ProgressBar progress("Loading", 1);
  uint64_t total = 0;
  for (const LinearSlot& slot : model.linears) total += slot.selection.bytes;
  uint64_t loaded = 0;
  for (LinearSlot& slot : model.linears) {
    slot.kernel = loader.linear(backend, slot);
    slot.kernel->tiles = slot.selection.tiles;
    slot.bank.members = {};
    progress.update(loaded += slot.selection.bytes, total);
  }
  for (AttentionSlot& slot : model.attentions) slot.kernel = loader.attention(backend, slot);
  for (RouterSlot& slot : model.routers) slot.kernel = backend.load_router(slot.routing);
}

}  // namespace nybble
