#include "ops/gated_delta_rule/gated_delta_rule.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace nybble {
namespace {

using KeyVector = std::array<double, GatedDeltaRuleOp::kMaxKeyDim>;

KeyVector of_unit_length(const float* values, int count) {
  double squares = GatedDeltaRuleOp::kEpsilon;
  for (int i = 0; i < count; ++i) squares += double{values[i]} * values[i];
  KeyVector unit{};
  for (int i = 0; i < count; ++i) unit[i] = values[i] / std::sqrt(squares);
  return unit;
}

}  // namespace

std::string GatedDeltaRuleOp::describe() const {
  return fmt::format("{} heads of {} over {} key heads of {}", heads.value_heads, heads.value_dim, heads.key_heads,
                     heads.key_dim);
}

std::shared_ptr<const Op> GatedDeltaRuleOp::shard(const OpShard& shard) const {
  const auto own = [&](const std::vector<float>& all) {
    return std::vector(all.begin() + shard.units.begin, all.begin() + shard.units.end);
  };
  return std::make_shared<GatedDeltaRuleOp>(
      DeltaHeads{shard.groups.size(), shard.units.size(), heads.key_dim, heads.value_dim}, own(rates),
      own(time_biases));
}

std::vector<float> GatedDeltaRuleOp::constants() const {
  std::vector<float> both = rates;
  both.insert(both.end(), time_biases.begin(), time_biases.end());
  return both;
}

double GatedDeltaRuleOp::decay(int head, float a) const {
  const double x = double{a} + time_biases[head];
  return std::exp(-rates[head] * (std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)))));
}

void GatedDeltaRuleOp::reference(const OpCall& call, const OpHost& host) const {
  const Step& step = *host.step;
  const int keys = heads.key_dim;
  const int values = heads.value_dim;
  host.pool.run(static_cast<int>(step.sequences.size()) * heads.value_heads, [&](int task, int) {
    const int head = task % heads.value_heads;
    const SequenceSpan& span = step.sequences[task / heads.value_heads];
    const auto state_of = [&](int32_t slot) { return host.state + slot * state_floats() + head * keys * values; };
    std::vector<float> state(size_t{1} * keys * values);
    if (const int32_t loaded = step.loaded_slots[task / heads.value_heads]; loaded >= 0)
      std::copy_n(state_of(loaded), state.size(), state.begin());

    for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
      const float* input = call.inputs[0].row<float>(row);
      const float* gates = call.inputs[1].row<float>(row);
      const KeyVector q = of_unit_length(input + heads.key_head_of(head) * keys, keys);
      const KeyVector k = of_unit_length(input + heads.key_columns() + heads.key_head_of(head) * keys, keys);
      const float* v = input + 2 * heads.key_columns() + head * values;
      const double beta = 1 / (1 + std::exp(-double{gates[head]}));
      const double kept = decay(head, gates[heads.value_heads + head]);
      for (int j = 0; j < values; ++j) {
        double recalled = 0;
        for (int i = 0; i < keys; ++i) recalled += kept * state[i * values + j] * k[i];
        double output = 0;
        for (int i = 0; i < keys; ++i) {
          float& entry = state[i * values + j];
          entry = static_cast<float>(kept * entry + k[i] * beta * (v[j] - recalled));
          output += entry * q[i];
        }
        call.output.row<float>(row)[head * values + j] = static_cast<float>(output / std::sqrt(keys));
      }
      if (step.stored_slots[row] >= 0) std::ranges::copy(state, state_of(step.stored_slots[row]));
    }
  });
}

PortableLaunch GatedDeltaRuleOp::launch(const OpCall& /*call*/, int sequences) const {
  return {{sequences, heads.value_heads, ceil_div(heads.value_dim, threads())},
          {heads.key_heads, heads.value_heads, heads.key_dim, heads.value_dim},
          {kEpsilon}};
}

OpProblem gated_delta_rule_example(const DeltaHeads& heads) {
  std::vector<float> rates;
  std::vector<float> biases;
  for (int head = 0; head < heads.value_heads; ++head) {
    rates.push_back(0.002F * std::pow(20.0F, static_cast<float>(head % 4)));
    biases.push_back(2 * std::sin(static_cast<float>(head)));
  }
  return {std::make_shared<GatedDeltaRuleOp>(heads, std::move(rates), std::move(biases)),
          {{heads.input_columns()}, {2 * heads.value_heads}},
          {heads.value_columns()}};
}

std::vector<OpProblem> gated_delta_rule_examples() {
  return {gated_delta_rule_example({1, 2, 128, 128}), gated_delta_rule_example({2, 6, 21, 13}),
          gated_delta_rule_example({1, 1, 8, 150})};
}

}  // namespace nybble
