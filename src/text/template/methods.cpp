#include <algorithm>

#include "base/error.h"
#include "text/template/builtins.h"
#include "text/template/printing.h"
#include "text/template/text_operations.h"

namespace nybble::jinja {
namespace {

using Method = Builtin<Value>;

template <Side kSide>
Value strip_method(const Value& self, Arguments& arguments) {
  return strip(self.text(), arguments.take_or_none("chars"), kSide);
}

template <auto kSplit>
Value split_method(const Value& self, Arguments& arguments) {
  const Value separator = arguments.take_or_none("sep");
  return kSplit(self.text(), separator, arguments.take_integer("maxsplit", -1));
}

template <Side kSide>
bool has_affix(const Value& self, const Value& affix) {
  Budget::spend_on_bytes(affix.view().size());
  return kSide == Side::kLeft ? self.view().starts_with(affix.view()) : self.view().ends_with(affix.view());
}

template <Side kSide>
Value affix_method(const Value& self, Arguments& arguments) {
  const Value affix = arguments.take("affix");
  if (!affix.is(Kind::kTuple)) return has_affix<kSide>(self, affix);
  Budget::spend(affix.length());
  return std::ranges::any_of(affix.items(), [&](const Value& one) { return has_affix<kSide>(self, one); });
}

template <Side kSide>
Value remove_affix(const Value& self, Arguments& arguments) {
  const Value affix = arguments.take("affix");
  const size_t size = has_affix<kSide>(self, affix) ? affix.view().size() : 0;
  return kSide == Side::kLeft ? self.text().part(size) : self.text().part(0, self.view().size() - size);
}

Value find_method(const Value& self, Arguments& arguments) {
  const size_t found = find_text(self.view(), arguments.take("sub").view());
  if (found == std::string_view::npos) return Value::from_integer(-1);
  return Value::from_integer(count_characters(self.view().substr(0, found)));
}

Value rfind_method(const Value& self, Arguments& arguments) {
  const Items parts = split_from_right(self.text(), arguments.take("sub").text(), 1);
  return Value::from_integer(parts.size() == 1 ? Integer{-1} : Integer{parts.front().length()});
}

Value partition_method(const Value& self, Arguments& arguments) {
  const Value separator = arguments.take("sep");
  if (separator.text().empty()) fail("cannot split at an empty separator");
  const size_t size = self.view().size();
  const size_t begin = std::min(find_text(self.view(), separator.view()), size);
  const size_t end = std::min(begin + separator.view().size(), size);
  return {Items{self.text().part(0, begin), self.text().part(begin, end), self.text().part(end)}, Kind::kTuple};
}

Value replace_method(const Value& self, Arguments& arguments) {
  const Value old = arguments.take("old");
  const Value replacement = arguments.take("new");
  return replace(self.text(), old.view(), replacement.text(), arguments.take_integer("count", -1));
}

Value join_method(const Value& self, Arguments& arguments) {
  const Value parts = arguments.take("iterable").iterate();
  Budget::spend(parts.items().size());
  Text joined;
  for (const Value& part : parts.items()) {
    if (&part != parts.items().data()) joined.append(self.text());
    joined.append(part.text());
  }
  return joined;
}

template <bool (*kHolds)(char32_t)>
Value all_characters(const Value& self, Arguments& /*arguments*/) {
  Budget::spend(self.view().size());
  bool all = self.truth();
  for_each_character(self.view(), [&](Character c) { all = all && kHolds(c.code); });
  return all;
}

constexpr Method kStringMethods[] = {
    {"strip", strip_method<Side::kBoth>},
    {"lstrip", strip_method<Side::kLeft>},
    {"rstrip", strip_method<Side::kRight>},
    {"split", split_method<split>},
    {"rsplit", split_method<split_from_right>},
    {"splitlines",
     [](const Value& self, Arguments& arguments) -> Value {
       return split_lines(self.text(), arguments.take_flag("keepends"));
     }},
    {"partition", partition_method},
    {"startswith", affix_method<Side::kLeft>},
    {"endswith", affix_method<Side::kRight>},
    {"removeprefix", remove_affix<Side::kLeft>},
    {"removesuffix", remove_affix<Side::kRight>},
    {"find", find_method},
    {"rfind", rfind_method},
    {"count",
     [](const Value& self, Arguments& arguments) {
       return Value::from_integer(split(self.text(), arguments.take("sub").text(), -1).size() - 1);
     }},
    {"replace", replace_method},
    {"join", join_method},
    {"format", [](const Value& self, Arguments& arguments) -> Value { return format_braces(self.text(), arguments); }},
    {"lower", [](const Value& self, Arguments&) -> Value { return change_case(self.text(), Case::kLower); }},
    {"upper", [](const Value& self, Arguments&) -> Value { return change_case(self.text(), Case::kUpper); }},
    {"capitalize", [](const Value& self, Arguments&) -> Value { return capitalize(self.text()); }},
    {"title", [](const Value& self, Arguments&) -> Value { return title_as_python(self.text()); }},
    {"isspace", all_characters<is_space>},
    {"isalpha", all_characters<is_letter>},
    {"isdecimal", all_characters<is_decimal>},
    {"isdigit", all_characters<is_digit>},
};

Value get_method(const Value& self, Arguments& arguments) {
  const Value* found = self.dict().find(arguments.take("key"));
  const Value fallback = arguments.take_or_none("default");
  return found == nullptr ? fallback : *found;
}

Value copy_method(const Value& self, Arguments& /*arguments*/) { return self; }

constexpr Method kDictMethods[] = {
    {"get", get_method},
    {"items", [](const Value& self, Arguments&) { return Value(self.dict().entries(), Kind::kView); }},
    {"keys", [](const Value& self, Arguments&) { return Value(self.dict().keys(), Kind::kView); }},
    {"values", [](const Value& self, Arguments&) { return Value(self.dict().values(), Kind::kView); }},
    {"copy", copy_method},
};

Value count_method(const Value& self, Arguments& arguments) {
  const Value wanted = arguments.take("value");
  return Value::from_integer(
      std::ranges::count_if(self.items(), [&](const Value& item) { return equal(item, wanted); }));
}

Value index_method(const Value& self, Arguments& arguments) {
  const Value wanted = arguments.take("value");
  const auto found = std::ranges::find_if(self.items(), [&](const Value& item) { return equal(item, wanted); });
  if (found == self.items().end()) fail("'index' did not find its value");
  return Value::from_integer(found - self.items().begin());
}

constexpr Method kListMethods[] = {{"count", count_method}, {"index", index_method}, {"copy", copy_method}};

}  // namespace

Value call_method(const Value& subject, std::string_view name, Arguments& arguments) {
  const Method* method = subject.is_string()       ? find_builtin(kStringMethods, name)
                         : subject.is(Kind::kDict) ? find_builtin(kDictMethods, name)
                                                   : find_builtin(kListMethods, name);
  if (method == nullptr) fail("the method '{}' of {} is not supported", name, subject.describe());
  return (*method)(subject, arguments);
}

}  // namespace nybble::jinja
