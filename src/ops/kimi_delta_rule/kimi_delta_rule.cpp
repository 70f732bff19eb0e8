#include "ops/kimi_delta_rule/kimi_delta_rule.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble {

std::string KimiDeltaRuleOp::describe() const { return fmt::format("{} heads of {}", heads(), dim()); }

std::shared_ptr<const Op> KimiDeltaRuleOp::shard(const OpShard& shard) const {
  const auto own = [&](const std::vector<float>& all, int each) {
    return std::vector(all.begin() + shard.units.begin * each, all.begin() + shard.units.end * each);
  };
  return std::make_shared<KimiDeltaRuleOp>(own(rates, 1), own(biases, dim()), least);
}

std::vector<float> KimiDeltaRuleOp::constants() const {
  std::vector<float> both = rates;
  both.insert(both.end(), biases.begin(), biases.end());
  return both;
}

void KimiDeltaRuleOp::reference(const OpCall& call, const OpHost& host) const {
  const Step& step = *host.step;
  const int size = dim();
  const auto inverse_length = [&](const float* values) {
    return 1 / std::sqrt(std::transform_reduce(values, values + size, values, double{kEpsilon}, std::plus<>(),
                                               std::multiplies<double>()));
  };
  host.pool.run(static_cast<int>(step.sequences.size()) * heads(), [&](int task, int) {
    const int head = task % heads();
    const SequenceSpan& span = step.sequences[task / heads()];
    std::vector<float> state(size_t{1} * size * size);
    const auto state_of = [&](int32_t slot) { return host.state + slot * state_floats() + head * std::ssize(state); };
    if (const int32_t loaded = step.loaded_slots[task / heads()]; loaded >= 0)
      std::copy_n(state_of(loaded), state.size(), state.begin());

    for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
      const float* q = call.inputs[0].row<float>(row) + head * size;
      const float* k = q + heads() * size;
      const float* v = k + heads() * size;
      const double key_factor = inverse_length(k);
      std::array<double, kMaxDim> kept{};
      std::array<double, kMaxDim> changes{};
      std::array<double, kMaxDim> sums{};
      std::copy_n(v, size, changes.begin());
      for (int i = 0; i < size; ++i) {
        const double gate = double{call.inputs[1].row<float>(row)[head * size + i]} + biases[head * size + i];
        kept[i] = std::exp(least / (1 + std::exp(-rates[head] * gate)));
        for (int j = 0; j < size; ++j) changes[j] -= kept[i] * k[i] * key_factor * state[i * size + j];
      }
      const double beta = 1 / (1 + std::exp(-double{call.inputs[2].row<float>(row)[head]}));
      for (int i = 0; i < size; ++i) {
        for (int j = 0; j < size; ++j) {
          float& entry = state[i * size + j];
          entry = static_cast<float>(kept[i] * entry + beta * k[i] * key_factor * changes[j]);
          sums[j] += double{entry} * q[i];
        }
      }
      const double query_factor = inverse_length(q) / std::sqrt(size);
      for (int j = 0; j < size; ++j)
        call.output.row<float>(row)[head * size + j] = static_cast<float>(sums[j] * query_factor);
      if (step.stored_slots[row] >= 0) std::ranges::copy(state, state_of(step.stored_slots[row]));
    }
  });
}

PortableLaunch KimiDeltaRuleOp::launch(const OpCall& /*call*/, int sequences) const {
  return {{sequences, heads(), 1}, {heads(), dim()}, {least, kEpsilon}};
}

std::vector<OpProblem> kimi_delta_rule_examples() {
  const auto example = [](int heads, int dim) -> OpProblem {
    std::vector<float> biases(size_t{1} * heads * dim);
    for (size_t i = 0; i < biases.size(); ++i) biases[i] = 3 * std::sin(static_cast<float>(i)) - 3;
    std::vector<float> rates(heads);
    std::iota(rates.begin(), rates.end(), 0.5F);
    return {std::make_shared<KimiDeltaRuleOp>(std::move(rates), std::move(biases), -5.0F),
            {{3 * heads * dim}, {heads * dim}, {heads}},
            {heads * dim}};
  };
  return {example(1, KimiDeltaRuleOp::kMaxDim), example(3, 21), example(3, 48)};
}

}  // namespace nybble
