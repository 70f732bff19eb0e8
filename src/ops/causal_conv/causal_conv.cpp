#include "ops/causal_conv/causal_conv.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace nybble {

std::string CausalConvOp::describe() const { return fmt::format("{} taps over {} channels", taps, channels()); }

std::shared_ptr<const Op> CausalConvOp::shard(const OpShard& shard) const {
  std::vector<float> own;
  std::vector<float> own_biases;
  for (const Range run : shard.output) {
    own.insert(own.end(), weights.begin() + run.begin * taps, weights.begin() + run.end * taps);
    if (!biases.empty()) own_biases.insert(own_biases.end(), biases.begin() + run.begin, biases.begin() + run.end);
  }
  return std::make_shared<CausalConvOp>(std::move(own), taps, std::move(own_biases));
}

std::vector<float> CausalConvOp::constants() const {
  std::vector<float> both = weights;
  both.insert(both.end(), biases.begin(), biases.end());
  return both;
}

void CausalConvOp::reference(const OpCall& call, const OpHost& host) const {
  const Step& step = *host.step;
  const int width = channels();
  const auto state_of = [&](int32_t slot) { return host.state + slot * state_floats(); };
  host.pool.run(static_cast<int>(step.sequences.size()), [&](int sequence, int) {
    const SequenceSpan& span = step.sequences[sequence];
    const int32_t loaded = step.loaded_slots[sequence];
    for (int channel = 0; channel < width; ++channel) {
      std::array<float, kMaxTaps> window{};
      for (int tap = 0; tap + 1 < taps && loaded >= 0; ++tap) window[tap] = state_of(loaded)[tap * width + channel];
      for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
        window[taps - 1] = call.inputs[0].row<float>(row)[channel];
        double sum = biases.empty() ? 0 : biases[channel];
        for (int tap = 0; tap < taps; ++tap) sum += double{window[tap]} * weights[channel * taps + tap];
        call.output.row<float>(row)[channel] = static_cast<float>(sum / (1 + std::exp(-sum)));
        std::shift_left(window.begin(), window.end(), 1);
        const int32_t stored = step.stored_slots[row];
        for (int tap = 0; tap + 1 < taps && stored >= 0; ++tap) state_of(stored)[tap * width + channel] = window[tap];
      }
    }
  });
}

PortableLaunch CausalConvOp::launch(const OpCall& call, int /*sequences*/) const {
  return {block_for_each_run(call), {taps, biases.empty() ? 0 : 1}};
}

std::vector<OpProblem> causal_conv_examples() {
  const auto example = [](int channels, int taps, bool biased) -> OpProblem {
    std::vector<float> weights(size_t{1} * channels * taps);
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = std::sin(static_cast<float>(i));
    std::vector<float> biases(weights.rbegin(), weights.rbegin() + (biased ? channels : 0));
    return {std::make_shared<CausalConvOp>(std::move(weights), taps, std::move(biases)), {{channels}}, {channels}};
  };
  return {example(301, 4, true), example(33, 2, false), example(40, CausalConvOp::kMaxTaps, false),
          example(560, 4, true), example(48, CausalConvOp::kMaxTaps, false)};
}

}  // namespace nybble
