#include "ops/ngrams/ngrams.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/rms_norm/rms_norm.h"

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

void NgramMixOp::reference(const OpCall& call, const OpHost& host) const {
  const Step& step = *host.step;
  const int size = call.inputs[2].columns;
  const int streams = call.output.columns / size;
  const size_t window = size_t{1} * past() * size;
  host.pool.run(static_cast<int>(step.sequences.size()) * streams, [&](int task, int) {
    const SequenceSpan& span = step.sequences[task / streams];
    const int first = task % streams * size;
    const auto state_of = [&](int32_t slot) { return host.state + slot * state_floats() + task % streams * window; };
    // The old window, and then a row for each token.
    std::vector<float> history(window + size_t{1} * span.rows * size);
    if (const int32_t slot = step.loaded_slots[task / streams]; slot >= 0)
      std::copy_n(state_of(slot), window, history.begin());
    std::vector<float> gated(size);
    for (int offset = 0; offset < span.rows; ++offset) {
      const int row = span.first_row + offset;
      const float* key = call.inputs[0].row<float>(row) + first;
      const double score = std::transform_reduce(key, key + size, call.inputs[1].row<float>(row) + first, 0.0,
                                                 std::plus<>(), std::multiplies<double>()) /
                           std::sqrt(size);
      const double root = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), 1e-6)), score);
      const double gate = 1 / (1 + std::exp(-root));
      for (int i = 0; i < size; ++i) gated[i] = static_cast<float>(gate * call.inputs[2].row<float>(row)[i]);
      const double inverse = inverse_rms(gated, norm.epsilon);
      float* oldest = history.data() + size_t{1} * offset * size;
      for (int i = 0; i < size; ++i) {
        oldest[window + i] = static_cast<float>(gated[i] * inverse * norm.weight[first + i]);
        double sum = 0;
        for (int tap = 0; tap < taps; ++tap)
          sum += double{oldest[tap * dilation * size + i]} * weights[(first + i) * taps + tap];
        call.output.row<float>(row)[first + i] += static_cast<float>(gated[i] + sum / (1 + std::exp(-sum)));
      }
      if (const int32_t slot = step.stored_slots[row]; slot >= 0) std::copy_n(oldest + size, window, state_of(slot));
    }
  });
}

}  // namespace nybble
