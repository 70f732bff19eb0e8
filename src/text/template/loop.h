#pragma once

// Jinja's `loop` variable. The interpreter advances it, and access.cpp reads attributes such as loop.last from it.

#include <functional>
#include <optional>

#include "text/template/value.h"

namespace nybble::jinja {

// The progress of a `for`, which templates see as `loop`. Its condition is tested as late as possible, as in Jinja,
// since the body may change what the condition reads.
class Loop {
 public:
  using Condition = std::function<bool(const Value&)>;

  Loop(Value sequence, Condition condition) : sequence_(std::move(sequence)), condition_(std::move(condition)) {}

  std::optional<Value> next();
  // Drops the condition, which borrows from the `for`.
  void finish();
  Value attribute(const Value& name);

 private:
  // Whether that many items pass the condition.
  bool reaches(size_t count);
  const Value& accepted(size_t index) const { return sequence_.items()[accepted_[index]]; }

  Value sequence_;
  Condition condition_;
  MeteredVector<size_t> accepted_;
  size_t tested_ = 0;
  size_t visited_ = 0;
  bool finished_ = false;
};

}  // namespace nybble::jinja
