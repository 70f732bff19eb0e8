#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/template/access.h"
#include "text/template/builtins.h"
#include "text/template/operators.h"
#include "text/template/printing.h"
#include "text/template/text_operations.h"

namespace nybble::jinja {
namespace {

constexpr size_t kMaxForwardedArguments = 16;

Items items_of(const Value& value) {
  Items items = value.iterate().items();
  Budget::spend(items.size());
  return items;
}

// Follows an `attribute` argument such as "function.name" or "0"; none means the item itself.
Value follow(Value item, const Value& path, const Value& fallback = Value::none()) {
  if (path.is(Kind::kNone)) return item;
  for (const Value& step : path.is_string() ? split(path.text(), Text("."), -1) : Items{path}) {
    const std::string_view name = step.is_string() ? step.view() : "";
    uint32_t index = 0;
    const auto [end, error] = std::from_chars(name.begin(), name.end(), index);
    item = get_item(item, error == std::errc() && end == name.end() ? Value::from_integer(index) : step);
    if (item.is(Kind::kUndefined) && !fallback.is(Kind::kNone)) item = fallback;
  }
  return item;
}

// What the filters that order or group compare an item by.
struct SortKey {
  bool case_sensitive;
  Value path;

  static SortKey take(Arguments& arguments) {
    return {arguments.take_flag("case_sensitive"), arguments.take_or_none("attribute")};
  }
  Value operator()(const Value& item) const {
    const Value key = follow(item, path);
    return key.is_string() && !case_sensitive ? change_case(key.text(), Case::kLower) : key;
  }
};

Value sort(const Value& value, Arguments& arguments) {
  const bool descending = arguments.take_flag("reverse");
  const SortKey key = SortKey::take(arguments);
  const Items paths = key.path.is_string() ? split(key.path.text(), Text(","), -1) : Items{key.path};
  const auto keys = [&](const Value& item) -> Value {
    Items all;
    for (const Value& path : paths) all.push_back(SortKey{key.case_sensitive, path}(item));
    return all;
  };
  return sorted(items_of(value), keys, descending);
}

Value dictsort(const Value& value, Arguments& arguments) {
  const bool case_sensitive = arguments.take_flag("case_sensitive");
  const Value by = arguments.take("by", Text("key"));
  if (by.view() != "key" && by.view() != "value") fail("'dictsort' cannot sort by '{}'", by.view());
  const SortKey key{case_sensitive, Value::from_integer(by.view() == "key" ? 0 : 1)};
  return sorted(value.dict().entries(), key, arguments.take_flag("reverse"));
}

Value unique(const Value& value, Arguments& arguments) {
  const SortKey key = SortKey::take(arguments);
  Dict firsts;
  for (const Value& item : items_of(value)) {
    if (const Value mark = key(item); firsts.find(mark) == nullptr) firsts.set(mark, item);
  }
  return {firsts.values(), Kind::kGenerator};
}

template <Operator kBeats>
Value extreme(const Value& value, Arguments& arguments) {
  const SortKey key = SortKey::take(arguments);
  std::optional<Value> best;
  for (const Value& item : items_of(value)) {
    if (!best || apply(kBeats, key(item), key(*best)).truth()) best = item;
  }
  return best.value_or(Value());
}

Value sum(const Value& value, Arguments& arguments) {
  const Value path = arguments.take_or_none("attribute");
  Value total = arguments.take("start", Value::from_integer(0));
  if (total.is_string()) total.reject("a number or a list");
  for (const Value& item : items_of(value)) total = apply(Operator::kAdd, total, follow(item, path));
  return total;
}

Value join(const Value& value, Arguments& arguments) {
  const Value separator = arguments.take("d", Text());
  const Value path = arguments.take_or_none("attribute");
  const Items items = items_of(value);
  Text joined;
  for (const Value& item : items) {
    if (&item != items.data()) print(separator, joined);
    print(follow(item, path), joined);
  }
  return joined;
}

// Jinja's generators read nothing of a false value, not even their arguments.
Value empty_generator(Arguments& arguments) {
  arguments.take_positional_rest();
  arguments.take_named_rest();
  return {Items(), Kind::kGenerator};
}

// The remaining arguments, for the filter or test that the first of them named.
Arguments forward(const Value& name, Arguments& arguments) {
  Items positional = arguments.take_positional_rest();
  // A `map` of `map`s recurses once for each.
  if (positional.size() > kMaxForwardedArguments) fail("'{}' is given too many arguments", name.view());
  return {name.view(), std::move(positional), arguments.take_named_rest()};
}

Value map(const Value& value, Arguments& arguments) {
  if (!value.truth()) return empty_generator(arguments);
  Items items = items_of(value);
  if (arguments.has_positional()) {
    const Value name = arguments.take("filter");
    const Filter& filter = find_filter(name.view());
    const Arguments rest = forward(name, arguments);
    for (Value& item : items) {
      Arguments copy = rest;
      item = filter(item, copy);
    }
  } else {
    const Value path = arguments.take("attribute");
    const Value fallback = arguments.take_or_none("default");
    for (Value& item : items) item = follow(item, path, fallback);
  }
  return {std::move(items), Kind::kGenerator};
}

template <bool kByAttribute, bool kKeepIf>
Value choose(const Value& value, Arguments& arguments) {
  if (!value.truth()) return empty_generator(arguments);
  const Value path = kByAttribute ? arguments.take("attribute") : Value::none();
  const Value name = arguments.take("test", Text());
  const Test* test = name.truth() ? &find_test(name.view()) : nullptr;
  const Arguments rest = forward(name, arguments);
  Items kept;
  for (const Value& item : items_of(value)) {
    Arguments copy = rest;
    const Value subject = follow(item, path);
    if ((test == nullptr ? subject.truth() : (*test)(subject, copy)) == kKeepIf) kept.push_back(item);
  }
  return {std::move(kept), Kind::kGenerator};
}

Value first(const Value& value, Arguments& /*arguments*/) {
  const Value sequence = value.iterate();
  return sequence.items().empty() ? Value() : sequence.items().front();
}

Value last(const Value& value, Arguments& /*arguments*/) {
  if (value.is(Kind::kGenerator) || value.is(Kind::kMarkup)) value.reject("a sequence");
  const Value sequence = value.iterate();
  return sequence.items().empty() ? Value() : sequence.items().back();
}

Value reverse_filter(const Value& value, Arguments& /*arguments*/) {
  if (value.is_string()) return {reverse(value.text()), value.kind()};
  Items items = items_of(value);
  std::ranges::reverse(items);
  return {std::move(items), value.is(Kind::kGenerator) ? Kind::kList : Kind::kGenerator};
}

Value items_filter(const Value& value, Arguments& /*arguments*/) {
  return {value.is(Kind::kUndefined) ? Items() : value.dict().entries(), Kind::kGenerator};
}

Value length(const Value& value, Arguments& /*arguments*/) { return Value::from_integer(value.length()); }

constexpr Filter kSequenceFilters[] = {
    {"length", length},
    {"count", length},
    {"list", [](const Value& value, Arguments&) -> Value { return items_of(value); }},
    {"items", items_filter},
    {"first", first},
    {"last", last},
    {"reverse", reverse_filter},
    {"join", join},
    {"map", map},
    {"select", choose<false, true>},
    {"reject", choose<false, false>},
    {"selectattr", choose<true, true>},
    {"rejectattr", choose<true, false>},
    {"sort", sort},
    {"dictsort", dictsort},
    {"unique", unique},
    {"min", extreme<Operator::kLess>},
    {"max", extreme<Operator::kGreater>},
    {"sum", sum},
};

}  // namespace

const Filter* find_sequence_filter(std::string_view name) { return find_builtin(kSequenceFilters, name); }

}  // namespace nybble::jinja
