#include "engine/speculation/ngram_index.h"

#include <algorithm>
#include <bit>

#include "base/integers.h"

namespace nybble {

std::optional<int> NgramIndex::find(std::span<const int32_t> tokens, int shortest, int longest) {
  constexpr int kMaxCandidates = 256;
  const int length = static_cast<int>(tokens.size());
  if (length <= shortest) return std::nullopt;
  if (latest_.size() < tokens.size()) {
    latest_.assign(std::bit_ceil(2 * tokens.size()), 0);
    earlier_.assign(shortest, 0);
  }
  for (int end = static_cast<int>(earlier_.size()); end <= length; ++end) {
    uint64_t hash = 0;
    for (const int32_t token : tokens.subspan(end - shortest, shortest)) hash = random_bits(hash, token);
    int32_t& latest = latest_[hash & (latest_.size() - 1)];
    earlier_.push_back(latest);
    latest = end;
  }
  std::optional<int> best;
  int best_length = shortest - 1;
  int end = earlier_[length];
  for (int tried = 0; end > 0 && tried < kMaxCandidates && best_length < longest; ++tried, end = earlier_[end]) {
    int matched = 0;
    while (matched < std::min(longest, end) && tokens[end - 1 - matched] == tokens[length - 1 - matched]) ++matched;
    if (matched <= best_length) continue;
    best = end;
    best_length = matched;
  }
  return best;
}

}  // namespace nybble
