#pragma once

// Which LoRA adapter lies in which of the device's slots. The scheduler holds a slot for each running sequence with an
// adapter, and the engine then loads those that are new.

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "formats/adapter.h"
#include "ops/step.h"

namespace nybble {

class AdapterSlots {
 public:
  struct Load {
    int slot;
    std::shared_ptr<const Adapter> adapter;
  };

  explicit AdapterSlots(int count) : slots_(count) {}

  // The slot that has the adapter, or else the free one that was held longest ago. Nothing if others hold them all.
  std::optional<AdapterUse> hold(const std::shared_ptr<const Adapter>& adapter) {
    auto slot = std::ranges::find(slots_, adapter->digest, &Slot::digest);
    if (slot == slots_.end()) {
      slot = std::ranges::min_element(slots_, {}, [](const Slot& one) { return std::pair(one.holders, one.last_use); });
      if (slot->holders > 0) return std::nullopt;
      loads_.push_back({static_cast<int>(slot - slots_.begin()), adapter});
      slot->digest = adapter->digest;
    }
    ++slot->holders;
    slot->last_use = ++uses_;
    return AdapterUse{static_cast<int32_t>(slot - slots_.begin()), adapter->rank};
  }
  void release(AdapterUse& use) {
    if (use.slot >= 0) --slots_[use.slot].holders;
    use = {};
  }
  // In order, and before the next step starts.
  std::vector<Load> take_loads() { return std::exchange(loads_, {}); }
  void clear() {
    std::ranges::fill(slots_, Slot{});
    loads_.clear();
  }

 private:
  struct Slot {
    std::optional<uint64_t> digest;
    int holders = 0;
    uint64_t last_use = 0;
  };

  std::vector<Slot> slots_;
  std::vector<Load> loads_;
  uint64_t uses_ = 0;
};

}  // namespace nybble
