#pragma once

// Keeps the items of an open set apart, for the Matcher. It watches the bytes that a ByteMachine reads, and remembers
// each item. An item has only one spelling, so equal items have equal bytes.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/byte_machine.h"

namespace nybble {

class SetTracker {
 public:
  // A copy may try some bytes and be dropped. That spoils only the places that are further on than its original.
  struct Place {
    size_t first = 0;  // the finished items of the current set, among all
    size_t end = 0;
    size_t size = 0;        // of the item so far
    bool is_fresh = false;  // no finished item starts as it does
  };

  // Follows a step of the machine. False if that ends an item that the set has, or leaves no way to a new one.
  bool follow(Place& place, ByteMachine& machine, ByteMachine::StateId from, uint8_t byte, ByteMachine::StateId to);

  // What is left of each finished item that starts as the current one does.
  std::vector<std::string_view> rests(const Place& place) const;

 private:
  std::vector<std::string> items_;
};

}  // namespace nybble
