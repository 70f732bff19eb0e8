#pragma once

// Loads the weights of a planned model into its selected kernels. The Runner does so at start-up; `verify` passes a
// loader of its own, to record each layer's inputs.

#include <memory>

#include "compile/model.h"

namespace nybble {

// Loads the kernel that was selected for a slot. Overriding it lets a caller watch or change single layers.
class KernelLoader {
 public:
  virtual ~KernelLoader() = default;

  virtual std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const {
    return slot.selection.load(backend, slot.grouped);
  }
  virtual std::unique_ptr<Attention> attention(Backend& backend, const AttentionSlot& slot) const {
    return slot.selection.load(backend, slot.layer);
  }
  virtual std::unique_ptr<OpKernel> op(Backend& backend, const OpSlot& slot) const {
    return slot.selection.load(backend, slot.problem);
  }
};

// Loads every slot, and lets go of the files behind it. `host` takes those that are offloaded.
void load_kernels(Model& model, Backend& backend, Backend* host = nullptr, const KernelLoader& loader = {});

}  // namespace nybble
