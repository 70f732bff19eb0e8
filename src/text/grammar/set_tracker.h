#pragma once

// Keeps the items of an open set apart, for the ValueMatcher. It watches the bytes that a ByteMachine reads, and
// remembers a hash of each item. An item has only one spelling, so equal items have equal hashes.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "text/grammar/byte_machine.h"

namespace nybble {

class SetTracker {
 public:
  // A copy may try some bytes and be dropped. That spoils only the places that are further on than its original.
  struct Place {
    uint64_t hash = kNoBytes;  // of the item so far
    size_t first = 0;          // the items of the current set, among all
    size_t end = 0;
  };

  // Follows a step of the machine. False if that ends an item that the set has, or leaves it no other choice.
  bool follow(Place& place, ByteMachine& machine, ByteMachine::StateId from, uint8_t byte, ByteMachine::StateId to) {
    using enum ByteMachine::SetRole;
    if (machine.set_role(to) == kItem) {
      place.hash = (place.hash ^ byte) * kFnvPrime;
      return !machine.must_end(to) || is_new(place);
    }
    if (machine.set_role(from) == kItem) {
      if (!is_new(place)) return false;
      hashes_.resize(std::max(hashes_.size(), place.end + 1));
      hashes_[place.end++] = place.hash;
      place.hash = kNoBytes;
    }
    if (machine.set_role(to) == kOpened) place.first = place.end;
    return true;
  }

 private:
  static constexpr uint64_t kNoBytes = 0xCBF29CE484222325;
  static constexpr uint64_t kFnvPrime = 0x100000001B3;

  bool is_new(const Place& place) const {
    return std::ranges::count(std::span(hashes_).subspan(place.first, place.end - place.first), place.hash) == 0;
  }

  std::vector<uint64_t> hashes_;
};

}  // namespace nybble
