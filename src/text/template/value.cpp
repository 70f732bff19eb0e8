#include "text/template/value.h"

#include <algorithm>
#include <array>
#include <list>
#include <set>
#include <utility>

#include "base/error.h"
#include "text/template/characters.h"

namespace nybble::jinja {
namespace {

constexpr int kMaxValueDepth = 200;

constexpr size_t kMaxItemsWithoutIndex = 32;

// The strings among the first `count` items of a sequence.
struct StringIndex {
  std::set<std::string_view, std::less<>, Metered<std::string_view>> strings;
  size_t count = 0;
};

struct Sequence {
  Items items;
  bool read = false;
  std::shared_ptr<StringIndex> index;
};

// Unlike a double, this holds every integer exactly.
long double exact(const Value& number) {
  return number.is_integral() ? static_cast<long double>(number.integer()) : number.number();
}

int compare_strings(const Value& left, const Value& right) {
  Budget::spend_on_bytes(std::min(left.view().size(), right.view().size()));
  return left.view().compare(right.view());
}

bool equal_dicts(const Dict& left, const Dict& right) {
  if (left.keys().size() != right.keys().size()) return false;
  for (size_t i = 0; i < left.keys().size(); ++i) {
    const Value* other = right.find(left.keys()[i]);
    if (other == nullptr || !equal(left.values()[i], *other)) return false;
  }
  return true;
}

}  // namespace

Value::Value(Text text, Kind kind) : kind_(kind), object_(make_metered(std::move(text))) {}

Value::Value(Items items, Kind kind) : kind_(kind) {
  for (const Value& item : items) enclose(item);
  object_ = make_metered(Sequence{std::move(items)});
}

Value::Value(Dict dict) : kind_(Kind::kDict) {
  for (const Value& key : dict.keys()) enclose(key);
  for (const Value& value : dict.values()) enclose(value);
  object_ = make_metered(std::move(dict));
}

void Value::enclose(const Value& inner) {
  depth_ = std::max(depth_, inner.depth_ + 1);
  if (depth_ > kMaxValueDepth) fail("a value nests more than {} levels deep", kMaxValueDepth);
}

Value Value::none() {
  Value value;
  value.kind_ = Kind::kNone;
  return value;
}

Value Value::from_integer(Integer number) {
  if (number > Integer{UINT64_MAX} || -number > Integer{UINT64_MAX}) fail("integers past 64 bits are not supported");
  Value value;
  value.kind_ = Kind::kInteger;
  value.integer_ = number;
  return value;
}

Value Value::from_float(double number) {
  Value value;
  value.kind_ = Kind::kFloat;
  value.float_ = number;
  return value;
}

Value Value::undefined(const Value& name) {
  Value value;
  if (name.is_string()) value.object_ = name.object_;
  return value;
}

Value Value::from_namespace(Dict& attributes) {
  return from_object(Kind::kNamespace, std::shared_ptr<void>(std::shared_ptr<void>(), &attributes), {});
}

Value Value::from_object(Kind kind, std::shared_ptr<void> object, const Value& inner) {
  Value value;
  value.kind_ = kind;
  value.object_ = std::move(object);
  value.enclose(inner);
  return value;
}

bool Value::is_sized() const {
  return is(Kind::kUndefined) || is_string() || is_indexable() || is(Kind::kView) || is(Kind::kDict);
}

bool Value::is_hashable() const {
  Budget::spend(1);
  if (is(Kind::kTuple)) return std::ranges::all_of(items(), &Value::is_hashable);
  return !is(Kind::kList) && !is(Kind::kDict) && !is(Kind::kView);
}

Integer Value::integer() const {
  if (!is_integral()) reject("an integer");
  return integer_;
}

double Value::number() const {
  if (!is_number()) reject("a number");
  return is_integral() ? static_cast<double>(integer_) : float_;
}

const Text& Value::text() const {
  if (!is_string()) reject("a string");
  return object<Text>();
}

const Items& Value::items() const {
  if (!is_indexable() && !is(Kind::kView) && !is(Kind::kGenerator) && !is(Kind::kMethod)) reject("a list");
  return object<Sequence>().items;
}

const Dict& Value::dict() const {
  if (!is(Kind::kDict)) reject("a dict");
  return object<Dict>();
}

bool Value::truth() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !text().empty();
  return is_sized() ? length() > 0 : !is(Kind::kNone);
}

size_t Value::length() const {
  if (!is_sized()) reject("something with a length");
  if (is(Kind::kUndefined)) return 0;
  if (is_string()) return count_characters(view());
  return (is(Kind::kDict) ? dict().keys() : items()).size();
}

Value Value::iterate() const {
  if (is(Kind::kUndefined)) return Items();
  if (is(Kind::kDict)) return dict().keys();
  if (is_string()) {
    Items characters;
    for_each_character(view(), [&](Character c) { characters.emplace_back(text().part(c.begin, c.end)); });
    return characters;
  }
  if (is(Kind::kGenerator)) {
    // Python would go on where the last reader stopped, which a list that was computed at once cannot tell.
    if (std::exchange(object<Sequence>().read, true)) fail("reading a generator twice is not supported; add '| list'");
  } else if (!is_sized()) {
    reject("something to iterate over");
  }
  return *this;
}

// Templates ask for each property of a tool whether it is in `required`, so a long list gets an index.
bool Value::has_item(const Value& item) const {
  const Items& all = items();
  if (!item.is_string() || all.size() <= kMaxItemsWithoutIndex) {
    return std::ranges::any_of(all, [&](const Value& other) { return equal(item, other); });
  }
  std::shared_ptr<StringIndex>& index = object<Sequence>().index;
  if (!index) index = make_metered(StringIndex());
  const auto charged = [](const Value& string) {
    constexpr size_t kStepsOfSearch = 8;
    Budget::spend(kStepsOfSearch);
    Budget::spend_on_bytes(kStepsOfSearch * string.view().size());
    return string.view();
  };
  for (; index->count < all.size(); ++index->count) {
    Budget::spend(1);
    if (all[index->count].is_string()) index->strings.insert(charged(all[index->count]));
  }
  return index->strings.contains(charged(item));
}

void Value::append_items(const Items& more) {
  for (const Value& item : more) enclose(item);
  Items& items = object<Sequence>().items;
  items.insert(items.end(), more.begin(), more.end());
}

std::string Value::describe() const {
  constexpr std::array kNames = {"an undefined value",
                                 "none",
                                 "a boolean",
                                 "an integer",
                                 "a float",
                                 "a string",
                                 "a 'safe' string",
                                 "a list",
                                 "a tuple",
                                 "a range",
                                 "a view of a dict",
                                 "a generator",
                                 "a dict",
                                 "a namespace",
                                 "a loop",
                                 "a macro",
                                 "a function",
                                 "a method"};
  if (is(Kind::kUndefined) && object_) return fmt::format("the undefined '{}'", object<Text>().view());
  return kNames.at(static_cast<size_t>(kind_));
}

void Value::reject(std::string_view expected) const { fail("expected {}, not {}", expected, describe()); }

Items Dict::entries() const {
  Items entries;
  for (size_t i = 0; i < keys_.size(); ++i) entries.emplace_back(Items{keys_[i], values_[i]}, Kind::kTuple);
  return entries;
}

std::optional<size_t> Dict::position(const Value& key) const {
  if (key.is_string()) {
    Budget::spend_on_bytes(key.view().size());
    const auto found = string_positions_.find(key.view());
    return found == string_positions_.end() ? std::nullopt : std::optional(found->second);
  }
  if (!key.is_hashable()) key.reject("a key");
  const auto found = std::ranges::find_if(keys_, [&](const Value& other) { return equal(key, other); });
  return found == keys_.end() ? std::nullopt : std::optional<size_t>(found - keys_.begin());
}

const Value* Dict::find(const Value& key) const {
  const std::optional<size_t> found = position(key);
  return found ? &values_[*found] : nullptr;
}

void Dict::set(const Value& key, Value value) {
  if (const std::optional<size_t> found = position(key)) {
    values_[*found] = std::move(value);
    return;
  }
  if (key.is_string()) string_positions_.emplace(key.view(), keys_.size());
  keys_.push_back(key);
  values_.push_back(std::move(value));
}

bool equal(const Value& left, const Value& right) {
  Budget::spend(1);
  if (left.is_number() && right.is_number()) return exact(left) == exact(right);
  if (left.is_string() && right.is_string()) return compare_strings(left, right) == 0;
  if (left.kind() != right.kind()) return false;
  if (left.is(Kind::kView) || left.is(Kind::kMethod) || left.is(Kind::kFunction)) left.reject("something to compare");
  if (left.is(Kind::kUndefined) || left.is_same_object(right)) return true;
  if (left.is_indexable()) return std::ranges::equal(left.items(), right.items(), equal);
  return left.is(Kind::kDict) && equal_dicts(left.dict(), right.dict());
}

bool less(const Value& left, const Value& right) {
  Budget::spend(1);
  if (left.is_number() && right.is_number()) return exact(left) < exact(right);
  if (left.is_string() && right.is_string()) return compare_strings(left, right) < 0;
  if (!left.is_list_or_tuple() || left.kind() != right.kind()) {
    fail("cannot order {} and {}", left.describe(), right.describe());
  }
  const auto [first, second] = std::ranges::mismatch(left.items(), right.items(), equal);
  return second != right.items().end() && (first == left.items().end() || less(*first, *second));
}

Items sorted(Items items, FunctionRef<Value(const Value&)> key, bool descending) {
  // A list's sort stays in bounds even where NaNs make the order inconsistent.
  std::list<std::pair<Value, Value>, Metered<std::pair<Value, Value>>> keyed;
  for (const Value& item : items) keyed.emplace_back(key(item), item);
  keyed.sort(
      [&](const auto& a, const auto& b) { return descending ? less(b.first, a.first) : less(a.first, b.first); });
  std::ranges::transform(keyed, items.begin(), [](const auto& entry) { return entry.second; });
  return items;
}

}  // namespace nybble::jinja
