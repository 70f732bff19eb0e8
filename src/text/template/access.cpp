#include "text/template/access.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "text/template/characters.h"
#include "text/template/loop.h"

namespace nybble::jinja {
namespace {

// Python's attributes of each kind, whether or not we can call them.
constexpr std::string_view kStringAttributes =
    " capitalize casefold center count encode endswith expandtabs find format format_map index isalnum isalpha isascii"
    " isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust lower lstrip"
    " maketrans partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip split"
    " splitlines startswith strip swapcase title translate upper zfill ";
constexpr std::string_view kDictAttributes = " copy fromkeys get items keys values ";
constexpr std::string_view kListAttributes = " copy count index ";
constexpr std::string_view kTupleAttributes = " count index ";
constexpr std::string_view kNumberAttributes =
    " as_integer_ratio bit_count bit_length conjugate denominator from_bytes fromhex hex imag is_integer numerator real"
    " to_bytes ";
constexpr std::string_view kGeneratorAttributes =
    " close gi_code gi_frame gi_running gi_suspended gi_yieldfrom send throw ";
// The sandbox of transformers makes these undefined, even where the dict has such a key.
constexpr std::string_view kDictChangers = " clear pop popitem setdefault update ";

bool is_listed(std::string_view name, std::string_view list) {
  if (name.empty() || name.size() > list.size() || name.find(' ') != std::string_view::npos) return false;
  for (size_t at = list.find(name); at != std::string_view::npos; at = list.find(name, at + 1)) {
    if (list[at - 1] == ' ' && list[at + name.size()] == ' ') return true;
  }
  return false;
}

std::optional<Value> find_attribute(const Value& subject, const Value& name) {
  const auto method_among = [&](std::string_view methods) {
    return is_listed(name.view(), methods) ? std::optional(Value(Items{subject, name}, Kind::kMethod)) : std::nullopt;
  };
  switch (subject.kind()) {
    case Kind::kString:
      return method_among(kStringAttributes);
    case Kind::kDict:
      return is_listed(name.view(), kDictChangers) ? Value::undefined(name) : method_among(kDictAttributes);
    case Kind::kList:
      return method_among(kListAttributes);
    case Kind::kTuple:
      return method_among(kTupleAttributes);
    case Kind::kNamespace: {
      const Value* found = subject.object<Dict>().find(name);
      return found == nullptr ? std::nullopt : std::optional(*found);
    }
    case Kind::kLoop:
      return subject.object<Loop>().attribute(name);
    case Kind::kNone:
    case Kind::kMethod:
      return std::nullopt;
    default:
      if (subject.is_number() && !is_listed(name.view(), kNumberAttributes)) return std::nullopt;
      if (subject.is(Kind::kGenerator) && !is_listed(name.view(), kGeneratorAttributes)) return std::nullopt;
      fail("cannot read '{}' of {}", name.view(), subject.describe());
  }
}

// The offset that lies `count` characters after `offset`.
size_t advance(std::string_view text, size_t offset, Integer count) {
  for (; count > 0 && offset < text.size(); --count) offset = character_at(text, offset).end;
  return offset;
}

std::optional<Value> find_item(const Value& subject, const Value& key) {
  if (subject.is(Kind::kUndefined) || subject.is(Kind::kMarkup)) {
    fail("cannot read {} of {}", key.is_string() ? fmt::format("'{}'", key.view()) : "an item", subject.describe());
  }
  if (subject.is(Kind::kDict) && key.is_hashable()) {
    const Value* found = subject.dict().find(key);
    return found == nullptr ? std::nullopt : std::optional(*found);
  }
  if (!key.is_integral() || !(subject.is_string() || subject.is_indexable())) return std::nullopt;
  const Integer length = subject.length();
  const Integer index = key.integer() < 0 ? key.integer() + length : key.integer();
  if (index < 0 || index >= length) return std::nullopt;
  if (subject.is_indexable()) return subject.items()[index];
  const Character character = character_at(subject.view(), advance(subject.view(), 0, index));
  return subject.text().part(character.begin, character.end);
}

}  // namespace

Value get_attribute(const Value& subject, const Value& name) {
  std::optional<Value> found = find_attribute(subject, name);
  if (!found) found = find_item(subject, name);
  return found ? *std::move(found) : Value::undefined(name);
}

Value get_item(const Value& subject, const Value& key) {
  std::optional<Value> found = find_item(subject, key);
  if (!found && key.is_string()) found = find_attribute(subject, key);
  return found ? *std::move(found) : Value::undefined(key);
}

Value get_slice(const Value& subject, const Value& start, const Value& stop, const Value& step) {
  if (!subject.is(Kind::kString) && !subject.is_indexable()) subject.reject("something to slice");
  const Integer stride = step.is(Kind::kNone) ? 1 : step.integer();
  if (stride == 0) fail("a slice cannot have a step of zero");
  const Integer length = subject.length();
  const Integer lowest = stride > 0 ? 0 : -1;
  const auto position = [&](const Value& bound, bool at_end) {
    if (bound.is(Kind::kNone)) return at_end ? lowest + length : lowest;
    return std::clamp(bound.integer() < 0 ? bound.integer() + length : bound.integer(), lowest, lowest + length);
  };
  const Integer first = position(start, stride < 0);
  const Integer last = position(stop, stride > 0);

  if (subject.is_string() && stride == 1) {
    const size_t begin = advance(subject.view(), 0, first);
    return subject.text().part(begin, advance(subject.view(), begin, last - first));
  }
  const Value sequence = subject.iterate();
  Items chosen;
  for (Integer i = first; stride > 0 ? i < last : i > last; i += stride) chosen.push_back(sequence.items()[i]);
  if (!subject.is_string()) return {std::move(chosen), subject.kind()};
  Text text;
  for (const Value& character : chosen) text.append(character.text());
  return text;
}

}  // namespace nybble::jinja
