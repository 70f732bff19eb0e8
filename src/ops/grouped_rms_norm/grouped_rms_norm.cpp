#include "ops/grouped_rms_norm/grouped_rms_norm.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace nybble {
namespace {

std::vector<int> kept_of_each(const std::vector<GroupedRmsNormOp::Group>& groups, const std::vector<Range>& runs) {
  std::vector<int> kept;
  int first = 0;
  for (const GroupedRmsNormOp::Group& group : groups) {
    int& columns = kept.emplace_back();
    for (const Range run : runs)
      columns += std::max(0, std::min(run.end, first + group.columns) - std::max(run.begin, first));
    first += group.columns;
  }
  return kept;
}

}  // namespace

std::string GroupedRmsNormOp::describe() const {
  const char* part = stage == Stage::kMeasure ? ", their mean squares" : ", by the mean squares of all ranks";
  return fmt::format("{} columns in {} group{}{}", weights.size(), groups.size(), groups.size() == 1 ? "" : "s",
                     stage == Stage::kWhole ? "" : part);
}

bool GroupedRmsNormOp::is_cut_by(const OpShard& shard) const {
  const std::vector<int> kept = kept_of_each(groups, shard.inputs.front());
  return !std::ranges::equal(kept, groups,
                             [](int columns, const Group& group) { return columns == 0 || columns == group.columns; });
}

std::shared_ptr<const GroupedRmsNormOp> GroupedRmsNormOp::at_stage(Stage other) const {
  auto own = std::make_shared<GroupedRmsNormOp>(*this);
  own->stage = other;
  return own;
}

std::shared_ptr<const Op> GroupedRmsNormOp::shard(const OpShard& shard) const {
  auto own = std::make_shared<GroupedRmsNormOp>(*this);
  const std::vector<int> kept = kept_of_each(groups, shard.inputs.front());
  for (size_t i = 0; i < groups.size(); ++i) {
    Group& group = own->groups[i];
    group.columns = kept[i];
    if (stage == Stage::kMeasure && group.heads_each > 0)
      group.mean_factor *= static_cast<float>(shard.units.size()) / (shard.groups.size() * group.heads_each);
  }
  own->weights.clear();
  for (const Range run : shard.inputs.front())
    own->weights.insert(own->weights.end(), weights.begin() + run.begin, weights.begin() + run.end);
  return own;
}

std::vector<float> GroupedRmsNormOp::constants() const {
  std::vector<float> all;
  float first = 0;
  for (const Group& group : groups) {
    all.insert(all.end(), {first, static_cast<float>(group.columns), group.mean_factor});
    first += static_cast<float>(group.columns);
  }
  all.insert(all.end(), weights.begin(), weights.end());
  return all;
}

void GroupedRmsNormOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    const float* from = call.inputs[0].row<float>(row);
    float* to = call.output.row<float>(row);
    Range columns;
    for (size_t index = 0; index < groups.size(); ++index) {
      columns = {columns.end, columns.end + groups[index].columns};
      double mean = 0;
      for (int i = columns.begin; i < columns.end; ++i) mean += double{from[i]} * from[i];
      mean =
          stage == Stage::kScale ? std::abs(call.inputs[1].row<float>(row)[index]) : mean * groups[index].mean_factor;
      if (stage == Stage::kMeasure) {
        to[index] = static_cast<float>(mean);
        continue;
      }
      const double inverse = 1 / std::sqrt(mean + epsilon);
      for (int i = columns.begin; i < columns.end; ++i) to[i] = static_cast<float>(from[i] * inverse * weights[i]);
    }
  });
}

PortableLaunch GroupedRmsNormOp::launch(const OpCall& call, int /*sequences*/) const {
  const int count = static_cast<int>(groups.size());
  return {{call.rows, count, 1}, {count, stage == Stage::kMeasure ? 1 : 0}, {epsilon}};
}

std::vector<OpProblem> grouped_rms_norm_examples() {
  using enum GroupedRmsNormOp::Stage;
  std::vector<float> weights(2400);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = 1 + std::sin(static_cast<float>(i));
  const GroupedRmsNormOp op({{2301}, {0, 0, 1}, {99, 0, 0.003F}}, weights, 0.1F);
  return {{op.at_stage(kWhole), {{2400}}, {2400}},
          {op.at_stage(kMeasure), {{2400}}, {3, true}},
          {op.at_stage(kScale), {{2400, true}, {3, true}}, {2400}}};
}

}  // namespace nybble
