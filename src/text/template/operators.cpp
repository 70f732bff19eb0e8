#include "text/template/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/template/printing.h"
#include "text/template/text_operations.h"

namespace nybble::jinja {
namespace {

bool both_integral(const Value& left, const Value& right) { return left.is_integral() && right.is_integral(); }

Value add_strings(const Value& left, const Value& right) {
  const bool markup = left.is(Kind::kMarkup) || right.is(Kind::kMarkup);
  Text sum;
  for (const Value* side : {&left, &right}) {
    if (markup && !side->is(Kind::kMarkup)) {
      sum.append(escape_html(side->text()));
    } else {
      sum.append(side->text());
    }
  }
  return {std::move(sum), markup ? Kind::kMarkup : Kind::kString};
}

Value add(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) return add_strings(left, right);
  if (both_integral(left, right)) return Value::from_integer(left.integer() + right.integer());
  if (left.is_number() && right.is_number()) return Value::from_float(left.number() + right.number());
  if (!left.is_list_or_tuple() || left.kind() != right.kind()) {
    fail("cannot add {} and {}", left.describe(), right.describe());
  }
  Items sum = left.items();
  sum.insert(sum.end(), right.items().begin(), right.items().end());
  return {std::move(sum), left.kind()};
}

Value multiply(const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) {
    const double product = left.number() * right.number();
    if (!both_integral(left, right)) return Value::from_float(product);
    if (std::abs(product) > 0x1p100) fail("integers past 64 bits are not supported");
    return Value::from_integer(left.integer() * right.integer());
  }
  if (left.is_number()) return multiply(right, left);
  if (left.is_string()) return {repeat(left.text(), right.integer()), left.kind()};
  if (!left.is_list_or_tuple()) left.reject("something to multiply");
  Items copies;
  for (Integer times = right.integer(); times > 0 && left.truth(); --times) {
    copies.insert(copies.end(), left.items().begin(), left.items().end());
  }
  return {std::move(copies), left.kind()};
}

// Python rounds the quotient down, so the remainder has the divisor's sign.
Value divide(Operator op, const Value& left, const Value& right) {
  const double divisor = right.number();
  if (divisor == 0) fail("division by zero");
  if (op == Operator::kDivide) return Value::from_float(left.number() / divisor);
  if (both_integral(left, right)) {
    const Integer remainder = (left.integer() % right.integer() + right.integer()) % right.integer();
    return Value::from_integer(op == Operator::kModulo ? remainder : (left.integer() - remainder) / right.integer());
  }
  double remainder = std::fmod(left.number(), divisor);
  if (remainder != 0 && (remainder < 0) != (divisor < 0)) remainder += divisor;
  if (op == Operator::kModulo) return Value::from_float(std::copysign(remainder, divisor));
  return Value::from_float(std::copysign(std::round((left.number() - remainder) / divisor), left.number() / divisor));
}

Value power(const Value& base, const Value& exponent) {
  if (!both_integral(base, exponent) || exponent.integer() < 0) {
    const double result = std::pow(base.number(), exponent.number());
    if (!std::isfinite(result)) fail("a power is not a finite real number");
    return Value::from_float(result);
  }
  Value result = Value::from_integer(1);
  for (Integer i = exponent.integer(); i > 0; --i) {
    Budget::spend(1);
    result = multiply(result, base);
  }
  return result;
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return find_text(container.view(), item.view()) != std::string_view::npos;
  if (container.is(Kind::kDict)) return container.dict().find(item) != nullptr;
  return container.iterate().has_item(item);
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kAdd:
      return add(left, right);
    case Operator::kSubtract:
      if (both_integral(left, right)) return Value::from_integer(left.integer() - right.integer());
      return Value::from_float(left.number() - right.number());
    case Operator::kMultiply:
      return multiply(left, right);
    case Operator::kModulo:
      if (!left.is(Kind::kString)) return divide(op, left, right);
      Budget::spend_on_bytes(left.view().size());
      return format_percent(left.text(), right.is(Kind::kTuple) ? right.items() : Items{right});
    case Operator::kDivide:
    case Operator::kFloorDivide:
      return divide(op, left, right);
    case Operator::kPower:
      return power(left, right);
    case Operator::kConcatenate: {
      Text joined;
      print(left, joined);
      print(right, joined);
      return joined;
    }
    case Operator::kEqual:
      return equal(left, right);
    case Operator::kNotEqual:
      return !equal(left, right);
    case Operator::kLess:
      return less(left, right);
    case Operator::kLessOrEqual:
      return less(left, right) || equal(left, right);
    case Operator::kGreater:
      return less(right, left);
    case Operator::kGreaterOrEqual:
      return less(right, left) || equal(left, right);
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
  }
  fail("unknown operator");
}

void apply_in_place(Operator op, Value& left, const Value& right) {
  const bool adds_same_kind = op == Operator::kAdd && left.kind() == right.kind();
  if (left.is_sole_owner() && left.is(Kind::kString) && (adds_same_kind || op == Operator::kConcatenate)) {
    print(right, left.object<Text>());
  } else if (left.is_sole_owner() && left.is(Kind::kList) && adds_same_kind) {
    left.append_items(right.items());
  } else {
    left = apply(op, left, right);
  }
}

Value negate(const Value& number) {
  return number.is_integral() ? Value::from_integer(-number.integer()) : Value::from_float(-number.number());
}

}  // namespace nybble::jinja
