#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/template/builtins.h"
#include "text/template/operators.h"
#include "text/template/printing.h"
#include "text/template/text_operations.h"

namespace nybble::jinja {
namespace {

// Jinja's filters leave a 'safe' string safe.
template <typename Change>
Value change_text(const Value& value, const Change& change) {
  const Value string = to_string(value);
  return {change(string.text()), string.kind()};
}

template <Case kCase>
Value case_filter(const Value& value, Arguments& /*arguments*/) {
  return change_text(value, [](const Text& text) { return change_case(text, kCase); });
}

Value trim(const Value& value, Arguments& arguments) {
  return change_text(value,
                     [&](const Text& text) { return strip(text, arguments.take_or_none("chars"), Side::kBoth); });
}

Value replace_filter(const Value& value, Arguments& arguments) {
  const Value old = to_string(arguments.take("old"));
  const Value replacement = to_string(arguments.take("new"));
  const Value count = arguments.take_or_none("count");
  return replace(to_string(value).text(), old.view(), replacement.text(), count.is(Kind::kNone) ? -1 : count.integer());
}

Value escape(const Value& value, Arguments& /*arguments*/) {
  return value.is(Kind::kMarkup) ? value : Value(escape_html(to_string(value).text()), Kind::kMarkup);
}

Text indentation(const Value& width) { return width.is_string() ? width.text() : repeat(Text(" "), width.integer()); }

Value indent(const Value& value, Arguments& arguments) {
  const Text margin = indentation(arguments.take("width", Value::from_integer(4)));
  const bool first = arguments.take_flag("first");
  const bool blank = arguments.take_flag("blank");
  Text text = value.text();
  text.append("\n");
  const Items lines = split_lines(text, false);
  const Items ended_lines = split_lines(text, true);
  Text result;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i == 0 ? first : blank || lines[i].truth()) result.append(margin);
    result.append(lines[i].text());
    if (i + 1 < lines.size()) result.append("\n", ended_lines[i].text().origin(lines[i].text().size()));
  }
  return {std::move(result), value.kind()};
}

Value format(const Value& value, Arguments& arguments) {
  if (value.is(Kind::kMarkup)) value.reject("a plain string");
  return format_percent(to_string(value).text(), arguments.take_positional_rest());
}

// transformers' filter, not Jinja's: it escapes no HTML and keeps the order of keys.
Value tojson(const Value& value, Arguments& arguments) {
  JsonStyle style;
  style.ascii_only = arguments.take_flag("ensure_ascii");
  if (const Value width = arguments.take_or_none("indent"); !width.is(Kind::kNone)) {
    style.indent = indentation(width);
    style.item_separator = Text(",");
  }
  if (const Value separators = arguments.take_or_none("separators"); !separators.is(Kind::kNone)) {
    const Value pair = separators.iterate();
    if (pair.items().size() != 2) fail("'tojson' takes two separators");
    style.item_separator = pair.items()[0].text();
    style.key_separator = pair.items()[1].text();
  }
  style.sort_keys = arguments.take_flag("sort_keys");
  return to_json(value, style);
}

Value default_filter(const Value& value, Arguments& arguments) {
  const Value fallback = arguments.take("default_value", Text());
  const bool also_if_false = arguments.take_flag("boolean");
  return value.is(Kind::kUndefined) || (also_if_false && !value.truth()) ? fallback : value;
}

// Python's float(); nothing where that raises an error that Jinja catches.
std::optional<double> read_float(const Value& value) {
  if (value.is_number() || value.is(Kind::kUndefined)) return value.number();
  if (!value.is_string()) return std::nullopt;
  const Text stripped = strip(value.text(), Value::none(), Side::kBoth);
  std::string digits;
  for_each_character(stripped.view(), [&](Character c) {
    if (c.code > '9' && is_decimal(c.code)) fail("numbers with the digit U+{:04X} are not supported", uint32_t{c.code});
    const bool groups_digits = c.code == '_' && c.begin > 0 && c.end < stripped.size() &&
                               is_decimal(stripped.view()[c.begin - 1]) &&
                               is_decimal(character_at(stripped.view(), c.end).code);
    if (!groups_digits) digits += to_utf8(c.code);
  });
  const size_t sign = digits.starts_with('+') && !digits.starts_with("+-") ? 1 : 0;
  double number = 0;
  const auto [end, error] = std::from_chars(digits.data() + sign, digits.data() + digits.size(), number);
  if (error == std::errc::invalid_argument || end != digits.data() + digits.size()) return std::nullopt;
  if (error != std::errc()) fail("the number {} is out of range", digits);
  return number;
}

Value int_filter(const Value& value, Arguments& arguments) {
  Value fallback = arguments.take("default", Value::from_integer(0));
  if (value.is_integral()) return Value::from_integer(value.integer());
  const std::optional<double> number = read_float(value);
  if (!number || std::isnan(*number)) return fallback;
  // Past this a double may have lost some of a string's digits.
  if (std::abs(*number) >= 0x1p53) fail("'int' does not support a number as large as {}", *number);
  return Value::from_integer(static_cast<int64_t>(*number));
}

Value float_filter(const Value& value, Arguments& arguments) {
  const Value fallback = arguments.take("default", Value::from_float(0));
  const std::optional<double> number = read_float(value);
  return number ? Value::from_float(*number) : fallback;
}

Value abs_filter(const Value& value, Arguments& /*arguments*/) {
  if (!value.is_integral()) return Value::from_float(std::abs(value.number()));
  return value.integer() < 0 ? negate(value) : Value::from_integer(value.integer());
}

Value round_filter(const Value& value, Arguments& arguments) {
  const Integer digits = arguments.take_integer("precision", 0);
  const Value method = arguments.take("method", Text("common"));
  if (digits < 0 || digits > 15) fail("'round' does not support a precision of {}", digits);
  if (method.view() == "ceil" || method.view() == "floor") {
    const double scale = std::pow(10, static_cast<int>(digits));
    const double whole =
        method.view() == "ceil" ? std::ceil(value.number() * scale) : std::floor(value.number() * scale);
    // Python passes through an integer, which has no negative zero.
    return Value::from_float(whole == 0 ? 0 : whole / scale);
  }
  if (method.view() != "common") fail("'round' has no method '{}'", method.view());
  if (value.is_integral()) return Value::from_integer(value.integer());
  return Value::from_float(read_float(Text(fmt::format("{:.{}f}", value.number(), static_cast<int>(digits)))).value());
}

constexpr Filter kFilters[] = {
    {"tojson", tojson},
    {"trim", trim},
    {"default", default_filter},
    {"d", default_filter},
    {"string", [](const Value& value, Arguments&) { return to_string(value); }},
    {"safe", [](const Value& value, Arguments&) { return Value(to_string(value).text(), Kind::kMarkup); }},
    {"escape", escape},
    {"e", escape},
    {"lower", case_filter<Case::kLower>},
    {"upper", case_filter<Case::kUpper>},
    {"capitalize", [](const Value& value, Arguments&) { return change_text(value, capitalize); }},
    {"title", [](const Value& value, Arguments&) -> Value { return title_as_jinja(to_string(value).text()); }},
    {"replace", replace_filter},
    {"indent", indent},
    {"format", format},
    {"int", int_filter},
    {"float", float_filter},
    {"abs", abs_filter},
    {"round", round_filter},
};

}  // namespace

const Filter& find_filter(std::string_view name) {
  const Filter* filter = find_builtin(kFilters, name);
  if (filter == nullptr) filter = find_sequence_filter(name);
  if (filter == nullptr) fail("the filter '{}' is not supported", name);
  return *filter;
}

}  // namespace nybble::jinja
