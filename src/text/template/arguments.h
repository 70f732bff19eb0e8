#pragma once

// Python's passing of positional and keyword arguments, and the type of an entry in a table of built-ins. The
// interpreter collects the arguments, and filters, tests, methods and functions take them.

#include <algorithm>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/error.h"
#include "text/template/value.h"

namespace nybble::jinja {

// The arguments of one call. The callee takes its parameters in their order; any that are left are an error.
class Arguments {
 public:
  using Named = MeteredVector<std::pair<Value, Value>>;

  Arguments(std::string_view callee, Items positional, Named named)
      : callee_(callee), positional_(std::move(positional)), named_(std::move(named)) {}

  std::optional<Value> take_if_given(std::string_view name) {
    if (taken_ < positional_.size()) return positional_[taken_++];
    return take_named(name);
  }
  std::optional<Value> take_named(std::string_view name) {
    Budget::spend(named_.size());
    const auto found = std::ranges::find(named_, name, [](const auto& entry) { return entry.first.view(); });
    if (found == named_.end()) return std::nullopt;
    Value value = found->second;
    named_.erase(found);
    return value;
  }
  Value take(std::string_view name) {
    std::optional<Value> value = take_if_given(name);
    if (!value) fail("'{}' lacks its argument '{}'", callee_, name);
    return *value;
  }
  Value take(std::string_view name, const Value& fallback) { return take_if_given(name).value_or(fallback); }
  Value take_or_none(std::string_view name) { return take(name, Value::none()); }
  bool take_flag(std::string_view name) { return take(name, false).truth(); }
  Integer take_integer(std::string_view name, Integer fallback) {
    return take(name, Value::from_integer(fallback)).integer();
  }

  bool has_positional() const { return taken_ < positional_.size(); }
  // Python's *args and **kwargs.
  Items take_positional_rest() {
    return {positional_.begin() + std::exchange(taken_, positional_.size()), positional_.end()};
  }
  Named take_named_rest() { return std::exchange(named_, {}); }

  void finish() const {
    if (has_positional()) fail("'{}' is given more arguments than the {} it supports", callee_, taken_);
    if (!named_.empty()) fail("'{}' does not take the argument '{}' here", callee_, named_.front().first.view());
  }

 private:
  std::string_view callee_;
  Items positional_;
  Named named_;
  size_t taken_ = 0;
};

// An entry in a table of filters, tests or methods.
template <typename Result>
struct Builtin {
  std::string_view name;
  Result (*apply)(const Value& subject, Arguments& arguments);

  Result operator()(const Value& subject, Arguments& arguments) const {
    // Most filters and methods read the whole of a string. Tests spend from the budget themselves.
    if (!std::is_same_v<Result, bool> && subject.is_string()) Budget::spend_on_bytes(subject.view().size());
    Result result = apply(subject, arguments);
    arguments.finish();
    return result;
  }
};

template <typename Result, size_t kSize>
const Builtin<Result>* find_builtin(const Builtin<Result> (&table)[kSize], std::string_view name) {
  const auto* found = std::ranges::find(table, name, &Builtin<Result>::name);
  return found == std::end(table) ? nullptr : found;
}

}  // namespace nybble::jinja
