#pragma once

// The index behind n-gram speculation (prompt lookup), which drafts what followed the same tokens earlier. Each
// Sequence has one.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace nybble {

// Finds where the end of a growing list of tokens has stood before, in constant time for each new token.
class NgramIndex {
 public:
  // The position after the longest earlier match of `shortest` to `longest` tokens; of equals, the latest.
  // Each call must have the same lengths as the last, and tokens that start with the last's.
  std::optional<int> find(std::span<const int32_t> tokens, int shortest, int longest);

 private:
  // Chains of the positions after the runs of `shortest` tokens that have one hash, latest first. 0 ends a chain.
  std::vector<int32_t> latest_;
  std::vector<int32_t> earlier_;  // by position
};

}  // namespace nybble
