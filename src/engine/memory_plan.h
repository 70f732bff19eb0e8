#pragma once

#include <cstdint>
#include <vector>

#include "engine/kv_pages.h"
#include "models/model.h"

namespace nybble {

struct MemoryPlan {
  uint64_t weights = 0;
  uint64_t activations = 0;
  uint64_t kv = 0;
  uint64_t available = 0;  // 0 if unknown
  std::vector<KvKind> kv_kinds;
  int longest_context = 0;  // that the pages hold: the limit asked for, or less where memory is short

  uint64_t total() const { return weights + activations + kv; }
};

// For a model whose kernels are selected. KV gets what the limits can use, or else what is left.
MemoryPlan plan_memory(const Model& model, const StepLimits& limits, Element activation_type, uint64_t available);

}  // namespace nybble
