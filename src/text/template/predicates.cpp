#include "base/error.h"
#include "text/template/builtins.h"
#include "text/template/operators.h"

namespace nybble::jinja {
namespace {

template <Kind... kKinds>
bool is_kind(const Value& value, Arguments& /*arguments*/) {
  return (value.is(kKinds) || ...);
}

template <Operator kOperator>
bool compares(const Value& value, Arguments& arguments) {
  return apply(kOperator, value, arguments.take("other")).truth();
}

bool leaves(const Value& value, const Value& divisor, int remainder) {
  return equal(apply(Operator::kModulo, value, divisor), Value::from_integer(remainder));
}

bool is_same(const Value& value, Arguments& arguments) {
  const Value other = arguments.take("other");
  if (value.kind() != other.kind()) return false;
  // Whether two equal numbers or strings are one object is up to the Python at hand.
  if (!value.is(Kind::kNone) && !value.is(Kind::kBool)) fail("'sameas' is supported for none and booleans alone");
  return equal(value, other);
}

constexpr Test kTests[] = {
    {"defined", [](const Value& value, Arguments&) { return !value.is(Kind::kUndefined); }},
    {"undefined", is_kind<Kind::kUndefined>},
    {"none", is_kind<Kind::kNone>},
    {"string", is_kind<Kind::kString, Kind::kMarkup>},
    {"mapping", is_kind<Kind::kDict>},
    {"boolean", is_kind<Kind::kBool>},
    {"integer", is_kind<Kind::kInteger>},
    {"float", is_kind<Kind::kFloat>},
    {"number", is_kind<Kind::kBool, Kind::kInteger, Kind::kFloat>},
    {"callable", is_kind<Kind::kUndefined, Kind::kLoop, Kind::kMacro, Kind::kFunction, Kind::kMethod>},
    {"true", [](const Value& value, Arguments&) { return value.is(Kind::kBool) && value.truth(); }},
    {"false", [](const Value& value, Arguments&) { return value.is(Kind::kBool) && !value.truth(); }},
    {"iterable", [](const Value& value,
                    Arguments&) { return value.is_sized() || value.is(Kind::kGenerator) || value.is(Kind::kLoop); }},
    {"sequence", [](const Value& value, Arguments&) { return value.is_sized() && !value.is(Kind::kView); }},
    {"even", [](const Value& value, Arguments&) { return leaves(value, Value::from_integer(2), 0); }},
    {"odd", [](const Value& value, Arguments&) { return leaves(value, Value::from_integer(2), 1); }},
    {"divisibleby", [](const Value& value, Arguments& arguments) { return leaves(value, arguments.take("num"), 0); }},
    {"sameas", is_same},
    {"in", compares<Operator::kIn>},
    {"==", compares<Operator::kEqual>},
    {"eq", compares<Operator::kEqual>},
    {"equalto", compares<Operator::kEqual>},
    {"!=", compares<Operator::kNotEqual>},
    {"ne", compares<Operator::kNotEqual>},
    {"<", compares<Operator::kLess>},
    {"lt", compares<Operator::kLess>},
    {"lessthan", compares<Operator::kLess>},
    {"<=", compares<Operator::kLessOrEqual>},
    {"le", compares<Operator::kLessOrEqual>},
    {">", compares<Operator::kGreater>},
    {"gt", compares<Operator::kGreater>},
    {"greaterthan", compares<Operator::kGreater>},
    {">=", compares<Operator::kGreaterOrEqual>},
    {"ge", compares<Operator::kGreaterOrEqual>},
};

}  // namespace

const Test& find_test(std::string_view name) {
  const Test* test = find_builtin(kTests, name);
  if (test == nullptr) fail("the test '{}' is not supported", name);
  return *test;
}

}  // namespace nybble::jinja
