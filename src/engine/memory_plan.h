#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/kv_pages.h"
#include "models/model.h"

namespace nybble {

struct MemoryPlan {
  uint64_t weights = 0;
  uint64_t offloaded = 0;  // more weights, in the host's memory
  uint64_t activations = 0;
  uint64_t kv = 0;
  uint64_t available = 0;  // 0 if unknown
  std::vector<KvKind> kv_kinds;
  int longest_context = 0;  // that the pages hold: the limit asked for, or less where memory is short

  uint64_t total() const { return weights + activations + kv; }
};

struct MemoryBudget {
  uint64_t available = 0;  // 0 if unknown
  std::optional<uint64_t> kv_bytes;
  std::optional<int> kv_tokens;
  // Memory that other programs need too, and that is taken as it is touched. Unless KV's size is given, it gets
  // half of what is left.
  bool is_shared = false;
  uint64_t largest_buffer = 0;  // which holds a layer's KV; 0 if there is no such limit
};

// For a model whose kernels are selected. KV gets what the limits can use, or else what is left.
MemoryPlan plan_memory(const Model& model, const StepLimits& limits, Element activation_type,
                       const MemoryBudget& budget);

}  // namespace nybble
