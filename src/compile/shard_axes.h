#pragma once

// Where each axis is cut between the ranks, for shard(). The GEMM that sums over an axis decides: its groups of weights
// and of rounded inputs must stay whole.

#include "compile/passes.h"

namespace nybble {

struct AxisShard {
  Range units;
  Range groups;

  bool empty() const { return units.size() == 0 || groups.size() == 0; }
};

// `sum` is that GEMM. The leader's shard is a largest one.
AxisShard shard_axis(const ShardAxis& axis, const GemmOp& sum, Rank rank, bool whole_experts);

// The columns of a sharded value that are left.
std::vector<Range> kept_columns(const Program& program, const Value& value, const AxisShard& shard);

}  // namespace nybble
