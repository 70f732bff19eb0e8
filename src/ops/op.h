#pragma once

// An operation of a Program: its parameters and its sharding rule. Layers make ops, and compile/ turns them into
// kernels. An op reads the inputs of its node and writes the node's one output.

#include <memory>
#include <string_view>
#include <vector>

#include "ops/matrix.h"

namespace nybble {

// What one rank keeps of a node, along the axis that its values are sharded by.
struct OpShard {
  Range units;   // heads, or channels
  Range groups;  // KV heads, or experts
  // The runs of columns that are left of each operand, counted in the whole operand.
  std::vector<std::vector<Range>> inputs;
  std::vector<Range> output;
};

class Op {
 public:
  virtual ~Op() = default;

  virtual std::string_view name() const = 0;
  // It reads its output before it writes it.
  virtual bool accumulates() const { return false; }
  // A row of its output depends on other rows, or on the step, so it must see every token.
  virtual bool mixes_rows() const { return false; }
  // Every rank must run it, even one that does not use its output.
  virtual bool is_collective() const { return false; }
  // The op for one rank's part of the operands; null if it is the same.
  virtual std::shared_ptr<const Op> shard(const OpShard& /*shard*/) const { return nullptr; }
};

}  // namespace nybble
