#include "engine/kernel_loader.h"

#include "base/progress.h"

namespace nybble {

void load_kernels(Model& model, Backend& backend, const KernelLoader& loader) {
  ProgressBar progress("Loading", 1);
  uint64_t total = 0;
  for (const LinearSlot& slot : model.linears) total += slot.selection.bytes;
  uint64_t loaded = 0;
  for (LinearSlot& slot : model.linears) {
    slot.kernel = loader.linear(slot.offloaded ? *model.host.backend : backend, slot);
    slot.kernel->tiles = slot.selection.tiles;
    slot.bank.members = {};
    progress.update(loaded += slot.selection.bytes, model.placement.rank.leads() ? total : 0);
  }
  for (AttentionSlot& slot : model.attentions) slot.kernel = loader.attention(backend, slot);
  for (RouterSlot& slot : model.routers)
    slot.kernel = (slot.offloaded ? *model.host.backend : backend).load_router(slot.routing);
  for (NormSlot& slot : model.norms) {
    const Matrix weights = backend.allocate(Element::kF32, 1, static_cast<int>(slot.norm.weight.size()));
    backend.upload(slot.norm.weight, weights);
    slot.loaded = {weights.row<float>(0), slot.norm.epsilon};
  }
}

}  // namespace nybble
