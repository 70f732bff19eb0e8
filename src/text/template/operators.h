#pragma once

// Jinja's arithmetic and comparison operators, with Python's semantics. The interpreter applies them, and so do some
// filters and tests.

#include "text/template/value.h"

namespace nybble::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value apply(Operator op, const Value& left, const Value& right);
// The same into `left`. A string or a list that nothing else refers to grows without being copied.
void apply_in_place(Operator op, Value& left, const Value& right);
Value negate(const Value& number);

}  // namespace nybble::jinja
