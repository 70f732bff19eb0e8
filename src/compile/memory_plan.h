#pragma once

// How a device's memory is divided between weights, activations, pages of KV and slots of recurrent state.
// engine/plan.cpp works it out before any weight is read.

#include <cstdint>
#include <optional>
#include <vector>

#include "cache/kv_pages.h"
#include "compile/model.h"

namespace nybble {

struct MemoryPlan {
  uint64_t weights = 0;
  uint64_t offloaded = 0;  // more weights, in the host's memory
  uint64_t activations = 0;
  uint64_t encoders = 0;  // of images and sound, with their own activations
  uint64_t adapters = 0;  // the slots for LoRA
  uint64_t kv = 0;
  uint64_t state = 0;      // of running sequences, their drafts and the prefix cache's snapshots
  uint64_t available = 0;  // 0 if unknown
  std::vector<KvKind> kv_kinds;
  int spare_pages = 0;  // after those of each pool, for the rows that pad a step
  int state_slots = 0;
  int longest_context = 0;  // that the pages hold: the limit asked for, or less where memory is short

  uint64_t total() const { return weights + activations + encoders + adapters + kv + state; }
  // That a layer allocates.
  int pages_of(int kv_kind) const { return kv_kinds[kv_kind].pages + spare_pages; }
  // The pages of an op with a cache, or else the slots.
  int units_of(const OpSlot& slot) const {
    const PortableOp& op = *slot.problem.op;
    return op.cached_columns() > 0 ? pages_of(op.kv_kind()) : state_slots;
  }
};

struct MemoryBudget {
  uint64_t available = 0;  // 0 if unknown
  std::optional<uint64_t> kv_bytes;
  std::optional<int> kv_tokens;
  // Memory that other programs need too, and that is taken as it is touched. Unless KV's size is given, it gets
  // half of what is left.
  bool is_shared = false;
  uint64_t largest_buffer = 0;  // which holds a layer's KV; 0 if there is no such limit
  bool keeps_snapshots = false;
  bool pads_steps = false;
  uint64_t encoders = 0;
};

// For a model whose kernels are selected. State and KV get what the limits can use. If memory is short, state gets half
// of what one full context leaves, and KV the rest.
MemoryPlan plan_memory(const Model& model, const StepLimits& limits, Element activation_type,
                       const MemoryBudget& budget);

}  // namespace nybble
