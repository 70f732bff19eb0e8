#include "ops/ngrams/ngrams.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

namespace nybble {

std::string NgramLookUpOp::describe() const {
  return fmt::format("{} heads over {} rows in mapped files", sizes.size(), std::reduce(sizes.begin(), sizes.end()));
}

void NgramLookUpOp::reference(const OpCall& call, const OpHost& host) const {
  const Step& step = *host.step;
  const int past = static_cast<int>(state_floats());
  const int heads = static_cast<int>(sizes.size());
  std::vector<int64_t> hashes(size_t{1} * call.rows * past);
  for (size_t sequence = 0; sequence < step.sequences.size(); ++sequence) {
    const SequenceSpan& span = step.sequences[sequence];
    std::array<float, kMaxTokens> before{};
    before.fill(static_cast<float>(end_of_text));
    if (const int32_t slot = step.loaded_slots[sequence]; slot >= 0)
      std::copy_n(host.state + slot * past, past, before.begin());
    for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
      const int32_t token = step.tokens[row];
      uint64_t hash = static_cast<uint64_t>(token) * multipliers[0];
      for (int i = 0; i < past; ++i) {
        hash ^= static_cast<uint64_t>(before[i]) * multipliers[i + 1];
        hashes[row * past + i] = static_cast<int64_t>(hash);
      }
      std::shift_right(before.begin(), before.end(), 1);
      std::fill_n(before.begin(), token == end_of_text ? past : 1, static_cast<float>(token));
      if (const int32_t slot = step.stored_slots[row]; slot >= 0)
        std::copy_n(before.begin(), past, host.state + slot * past);
    }
  }
  // A task for each head, since each may wait for the disk.
  const size_t width = call.output.columns / heads;
  host.pool.run(call.rows * heads, [&](int task, int) {
    const int row = task / heads;
    const int head = task % heads;
    const int64_t rest = hashes[row * past + head / (heads / past)] % sizes[head];
    read_row(offsets[head] + (rest < 0 ? rest + sizes[head] : rest),
             {call.output.row<float>(row) + head * width, width});
  });
}

}  // namespace nybble
