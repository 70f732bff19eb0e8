#pragma once

// Notices a reply that has got stuck in a loop, for vLLM's repetition_detection. Generation ends such a reply.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace nybble {

// A pattern of `min_size` to `max_size` tokens, `min_count` times in a row. A `max_size` of 0 turns it off.
struct RepetitionRule {
  int min_size = 0;
  int max_size = 0;
  int min_count = 0;
};

class RepetitionDetector {
 public:
  // Whether the reply now ends in a repetition. It must be called after every token.
  bool ends_in_loop(const RepetitionRule& rule, std::span<const int32_t> reply) {
    const int last = static_cast<int>(reply.size()) - 1;
    runs_.resize(std::min(rule.max_size, last) + 1);
    bool found = false;
    for (int size = std::max(rule.min_size, 1); size < std::ssize(runs_); ++size) {
      runs_[size] = reply[last] == reply[last - size] ? runs_[size] + 1 : 0;
      found = found || runs_[size] >= int64_t{size} * (rule.min_count - 1);
    }
    return found;
  }

 private:
  std::vector<int> runs_;  // for each size, how many tokens in a row have equalled the one that far before them
};

}  // namespace nybble
