#include "compile/memory_plan.h"

#include <algorithm>

#include "cache/state_slots.h"

namespace nybble {
namespace {

// `room` is absent if it is unknown.
int count_state_slots(const Model& model, const StepLimits& limits, const MemoryBudget& budget,
                      std::optional<uint64_t> room, uint64_t slot_bytes) {
  // Each sequence leaves up to three snapshots that a next turn may want, and a few more outlive their sequences.
  const uint64_t snapshots = budget.keeps_snapshots ? uint64_t{3} * limits.sequences + 16 : 2;
  uint64_t slots = uint64_t{1} * limits.sequences * (1 + limits.drafts) + snapshots;
  if (room && slot_bytes > 0) slots = std::min(slots, *room / slot_bytes);
  for (const OpSlot& slot : model.ops) {
    if (budget.largest_buffer > 0 && slot.problem.op->state_floats() > 0)
      slots = std::min(slots, budget.largest_buffer / slot.selection.bytes);
  }
  return static_cast<int>(std::clamp<uint64_t>(slots, kMinStateSlots, 1 << 24));
}

}  // namespace

MemoryPlan plan_memory(const Model& model, const StepLimits& limits, Element activation_type,
                       const MemoryBudget& budget) {
  const uint64_t available = budget.available;
  const bool sparing = budget.is_shared && !budget.kv_bytes && !budget.kv_tokens;
  const uint64_t activations = model.activation_bytes(limits, activation_type);
  MemoryPlan plan{.encoders = budget.encoders,
                  .adapters = model.adapter_bytes(activation_type),
                  .available = available,
                  .spare_pages = budget.pads_steps ? 1 : 0};
  for (const LinearSlot& slot : model.linears) (slot.offloaded ? plan.offloaded : plan.weights) += slot.selection.bytes;

  // Sizes every pool for `pages` pages of context over all sequences. A window needs less, however long they grow.
  const auto size_pools = [&](int pages) {
    plan.kv_kinds.clear();
    for (const int window : model.kv_windows) {
      const int64_t sliding = int64_t{limits.sequences} * (window / kPageTokens + 3) + limits.rows / kPageTokens;
      plan.kv_kinds.push_back({window, window == 0 ? pages : static_cast<int>(std::min<int64_t>(pages, sliding))});
    }
    plan.kv = 0;
    plan.activations = activations;
    const auto add_cache = [&](uint64_t page_bytes, int kind) {
      const uint64_t bytes = page_bytes * plan.kv_kinds[kind].pages;
      plan.kv += bytes;
      plan.activations += page_bytes * plan.spare_pages;
      return budget.largest_buffer == 0 || bytes <= budget.largest_buffer;
    };
    uint64_t widened = 0;
    for (const AttentionSlot& slot : model.attentions) {
      if (!add_cache(slot.selection.bytes, slot.layer.kv_kind)) return false;
      if (slot.selection.widens_kv && slot.layer.problem.fp8)
        widened = std::max(
            widened, 2 * slot.selection.bytes * std::min(plan.pages_of(slot.layer.kv_kind), limits.prompt_pages()));
    }
    plan.activations += widened;
    for (const OpSlot& slot : model.ops) {
      const PortableOp& op = *slot.problem.op;
      if (op.cached_columns() > 0 && !add_cache(slot.selection.bytes, op.kv_kind())) return false;
    }
    const uint64_t spared = sparing && pages > ceil_div(limits.context, kPageTokens) ? plan.kv : 0;
    return (available == 0 || plan.total() + spared <= available) && plan.kv <= budget.kv_bytes.value_or(plan.kv) &&
           pages <= ceil_div(budget.kv_tokens.value_or(pages * kPageTokens), kPageTokens);
  };
  if (model.has_state) {
    uint64_t slot_bytes = 0;
    for (const OpSlot& slot : model.ops) slot_bytes += slot.problem.op->state_floats() > 0 ? slot.selection.bytes : 0;
    size_pools(ceil_div(limits.context, kPageTokens));
    const uint64_t left = available - std::min(available, plan.total());
    const auto room = available == 0 ? std::nullopt : std::optional(left / (budget.is_shared ? 4 : 2));
    plan.state_slots = count_state_slots(model, limits, budget, room, slot_bytes);
    plan.state = slot_bytes * plan.state_slots;
  }
  constexpr int64_t kMaxPages = 1 << 24;
  int fitting = 0;
  int too_many =
      static_cast<int>(std::min(kMaxPages, int64_t{limits.sequences} * ceil_div(limits.context, kPageTokens))) + 1;
  while (fitting + 1 < too_many) {
    const int pages = (fitting + too_many) / 2;
    (size_pools(pages) ? fitting : too_many) = pages;
  }
  size_pools(fitting);
  plan.longest_context = std::min(limits.context, fitting * kPageTokens);
  return plan;
}

}  // namespace nybble
