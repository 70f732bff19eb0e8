#include "ops/selective_scan/selective_scan.h"

#include <fmt/core.h>

#include <algorithm>

namespace nybble {

std::string SelectiveScanOp::describe() const {
  return fmt::format("{} heads of {} over {} group{} of {}", shape.heads, shape.head_dim, shape.groups,
                     shape.groups == 1 ? "" : "s", shape.state_dim);
}

std::shared_ptr<const Op> SelectiveScanOp::shard(const OpShard& shard) const {
  return std::make_shared<SelectiveScanOp>(
      ScanShape{shard.units.size(), shape.head_dim, shard.groups.size(), shape.state_dim},
      std::vector(heads.begin() + shard.units.begin, heads.begin() + shard.units.end), limits);
}

std::vector<float> SelectiveScanOp::constants() const {
  std::vector<float> all;
  for (const Head& head : heads) all.insert(all.end(), {head.rate, head.time_bias, head.skip});
  return all;
}

double SelectiveScanOp::time_step(int head, float input) const {
  const double raw = double{input} + heads[head].time_bias;
  return std::clamp<double>(std::max(raw, 0.0) + std::log1p(std::exp(-std::abs(raw))), limits.least, limits.most);
}

void SelectiveScanOp::reference(const OpCall& call, const OpHost& host) const {
  const Step& step = *host.step;
  const int width = shape.head_dim;
  host.pool.run(static_cast<int>(step.sequences.size()) * shape.heads, [&](int task, int) {
    const int head = task % shape.heads;
    const int group = head / (shape.heads / shape.groups);
    const SequenceSpan& span = step.sequences[task / shape.heads];
    std::vector<float> state(size_t{1} * shape.state_dim * width);
    std::vector<double> sums(width);
    const auto state_of = [&](int32_t slot) { return host.state + slot * state_floats() + head * std::ssize(state); };
    if (const int32_t loaded = step.loaded_slots[task / shape.heads]; loaded >= 0)
      std::copy_n(state_of(loaded), state.size(), state.begin());

    for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
      const float* x = call.inputs[0].row<float>(row) + head * width;
      const float* b = call.inputs[0].row<float>(row) + shape.channels() + group * shape.state_dim;
      const float* c = b + shape.groups * shape.state_dim;
      const double time = time_step(head, call.inputs[1].row<float>(row)[head]);
      const double kept = std::exp(-heads[head].rate * time);
      for (int j = 0; j < width; ++j) sums[j] = double{heads[head].skip} * x[j];
      for (int i = 0; i < shape.state_dim; ++i) {
        float* entries = state.data() + i * width;
        const double written = time * b[i];
        const double read = c[i];
        for (int j = 0; j < width; ++j) {
          entries[j] = static_cast<float>(kept * entries[j] + written * x[j]);
          sums[j] += entries[j] * read;
        }
      }
      const float* z = call.inputs[2].row<float>(row) + head * width;
      float* output = call.output.row<float>(row) + head * width;
      for (int j = 0; j < width; ++j) output[j] = static_cast<float>(sums[j] * z[j] / (1 + std::exp(-double{z[j]})));
      if (step.stored_slots[row] >= 0) std::ranges::copy(state, state_of(step.stored_slots[row]));
    }
  });
}

PortableLaunch SelectiveScanOp::launch(const OpCall& /*call*/, int sequences) const {
  constexpr int kChannelsOfBlock = 16;
  return {{sequences, shape.heads, ceil_div(shape.head_dim, kChannelsOfBlock)},
          {shape.heads, shape.head_dim, shape.groups, shape.state_dim},
          {limits.least, limits.most}};
}

std::vector<OpProblem> selective_scan_examples() {
  const auto example = [](const ScanShape& shape, SelectiveScanOp::TimeLimits limits) -> OpProblem {
    std::vector<SelectiveScanOp::Head> heads;
    heads.reserve(shape.heads);
    for (int head = 0; head < shape.heads; ++head) {
      const auto angle = static_cast<float>(head);
      heads.push_back({0.002F * std::pow(20.0F, static_cast<float>(head % 4)), 2 * std::sin(angle), std::cos(angle)});
    }
    return {std::make_shared<SelectiveScanOp>(shape, std::move(heads), limits),
            {{shape.input_columns()}, {shape.heads}, {shape.channels()}},
            {shape.channels(), true}};
  };
  return {example({2, 64, 1, 128}, {}), example({6, 21, 2, 37}, {0.3F, 1.5F}), example({6, 80, 3, 19}, {0.1F, 2})};
}

}  // namespace nybble
