#include "compile/shard_axes.h"

#include <algorithm>
#include <numeric>

namespace nybble {
namespace {

constexpr Range scaled(Range range, int factor) { return {range.begin * factor, range.end * factor}; }

// Whole KV heads while there are enough. Otherwise several ranks repeat each, and share out its query heads.
AxisShard shard_heads(Rank rank, int heads, int kv_heads, const GemmOp& output) {
  const int inputs = output.members.front().front().inputs();
  const int head_dim = inputs / heads;
  const int group = heads / kv_heads;
  int inputs_together = 1;
  for (const std::vector<Part>& layer : output.members) {
    const int64_t unit = std::lcm<int64_t>(inputs_together, cut_unit(layer.front()).value_or(1));
    inputs_together = static_cast<int>(std::min<int64_t>(unit, inputs));
  }
  const int together = inputs_together / std::gcd(inputs_together, head_dim);
  if (kv_heads >= rank.count || (kv_heads > 1 && group % together != 0)) {
    const Range own = rank.share(kv_heads, together / std::gcd(together, group));
    return {scaled(own, group), own};
  }
  // The last KV heads get the spare ranks, so that the leader's share is a largest one.
  for (int kv_head = 0, first_rank = 0;; ++kv_head) {
    const int team = Rank{kv_heads - 1 - kv_head, kv_heads}.share(rank.count).size();
    if (rank.index < first_rank + team) {
      const Range own = Rank{rank.index - first_rank, team}.share(group, together);
      return {{kv_head * group + own.begin, kv_head * group + own.end}, {kv_head, kv_head + (own.size() > 0 ? 1 : 0)}};
    }
    first_rank += team;
  }
}

// Experts that cannot be cut stay whole, as if that had been asked for.
AxisShard shard_experts(Rank rank, const ShardAxis& axis, const GemmOp& down, bool whole_experts) {
  const int width = axis.units;
  int64_t unit = 1;
  for (const std::vector<Part>& expert : down.members)
    unit = std::min<int64_t>(std::lcm(unit, cut_unit(expert.front()).value_or(width)), width);
  if (whole_experts || unit == width) return {{0, width}, rank.share(axis.groups)};
  return {rank.share(width, static_cast<int>(unit)), {0, axis.groups}};
}

}  // namespace

AxisShard shard_axis(const ShardAxis& axis, const GemmOp& sum, Rank rank, bool whole_experts) {
  const Part& part = sum.members.front().front();
  if (axis.kind == ShardAxis::Kind::kExperts) return shard_experts(rank, axis, sum, whole_experts);
  if (axis.kind == ShardAxis::Kind::kHeads) return shard_heads(rank, axis.units, axis.groups, sum);
  return {rank.share(axis.units, cut_unit(part).value_or(kLeastUnit)), {0, 1}};
}

std::vector<Range> kept_columns(const Program& program, const Value& value, const AxisShard& shard) {
  std::vector<Range> kept;
  int first = 0;
  for (const Run& run : value.runs) {
    const Range items =
        run.per == Run::Per::kUnit ? shard.units : (run.per == Run::Per::kGroup ? shard.groups : Range{0, 1});
    const Range columns = {first + items.begin * run.columns, first + items.end * run.columns};
    if (!kept.empty() && kept.back().end == columns.begin) {
      kept.back().end = columns.end;
    } else {
      kept.push_back(columns);
    }
    first += run.columns * program.count_of(value.axis, run.per);
  }
  return kept;
}

}  // namespace nybble
