#include "text/template/printing.h"

#include <cmath>
#include <functional>

#include "base/error.h"
#include "text/template/characters.h"

namespace nybble::jinja {
namespace {

std::string spell_number(const Value& value) {
  if (value.is_integral()) return fmt::format("{}", value.integer());
  if (std::isnan(value.number())) return "nan";
  // fmt turns to exponents where Python does.
  const std::string digits = fmt::format("{}", value.number());
  return digits.find_first_not_of("-0123456789") == std::string::npos ? digits + ".0" : digits;
}

// `escape` gives the spelling of a character, or nothing where it stands for itself.
template <typename Escape>
void write_quoted(const Text& text, std::string_view quote, const Escape& escape, Text& out) {
  Budget::spend(text.size() / 2);
  out.append(quote);
  size_t copied = 0;
  for_each_character(text.view(), [&](Character c) {
    const std::string spelling = escape(c.code);
    if (spelling.empty()) return;
    out.append(text, copied, c.begin);
    out.append(spelling, text.origin(c.begin));
    copied = c.end;
  });
  out.append(text, copied);
  out.append(quote);
}

std::string common_escape(uint32_t code, char quote) {
  if (code == '\\' || code == quote) return {'\\', static_cast<char>(code)};
  return code == '\n' ? "\\n" : code == '\r' ? "\\r" : code == '\t' ? "\\t" : "";
}

std::string python_escape(uint32_t code, char quote) {
  std::string escape = common_escape(code, quote);
  if (!escape.empty() || is_printable(code)) return escape;
  if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
  return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(uint32_t code, bool ascii_only) {
  std::string escape = code == '\b' ? "\\b" : code == '\f' ? "\\f" : common_escape(code, '"');
  if (!escape.empty() || (code >= ' ' && (code <= '~' || !ascii_only))) return escape;
  if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

// Python's repr(), where that holds no address.
void represent(const Value& value, Text& out) {
  Budget::spend(1);
  if (value.is(Kind::kUndefined)) return out.append("Undefined");
  if (value.is(Kind::kNone)) return out.append("None");
  if (value.is(Kind::kBool)) return out.append(value.truth() ? "True" : "False");
  if (value.is_number()) return out.append(spell_number(value));
  if (value.is(Kind::kString)) {
    const auto holds = [&](char c) { return value.view().find(c) != std::string_view::npos; };
    const char quote = holds('\'') && !holds('"') ? '"' : '\'';
    return write_quoted(value.text(), {&quote, 1}, [&](char32_t code) { return python_escape(code, quote); }, out);
  }
  const bool is_dict = value.is(Kind::kDict);
  if (!is_dict && !value.is_list_or_tuple()) fail("printing {} is not supported", value.describe());
  const Items& items = is_dict ? value.dict().values() : value.items();
  out.append(is_dict ? "{" : value.is(Kind::kList) ? "[" : "(");
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out.append(", ");
    if (is_dict) {
      represent(value.dict().keys()[i], out);
      out.append(": ");
    }
    represent(items[i], out);
  }
  out.append(is_dict ? "}" : value.is(Kind::kList) ? "]" : items.size() == 1 ? ",)" : ")");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void write(const Value& value, int level) {
    Budget::spend(1);
    if (value.is_string()) {
      write_quoted(value.text(), "\"", [&](char32_t code) { return json_escape(code, style_.ascii_only); }, out_);
    } else if (value.is(Kind::kDict) || value.is_list_or_tuple()) {
      write_container(value, level);
    } else {
      out_.append(spell_scalar(value));
    }
  }

 private:
  static std::string spell_scalar(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return value.truth() ? "true" : "false";
    if (!value.is_number()) fail("cannot write {} as JSON", value.describe());
    if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
    return std::isnan(value.number()) ? "NaN" : spell_number(value);
  }

  void write_container(const Value& value, int level) {
    const bool is_dict = value.is(Kind::kDict);
    Items items = is_dict ? value.dict().keys() : value.items();
    if (is_dict && style_.sort_keys) items = sorted(items, std::identity(), false);
    out_.append(is_dict ? "{" : "[");
    for (const Value& item : items) {
      if (&item != items.data()) out_.append(style_.item_separator);
      break_line(level + 1);
      if (is_dict) {
        write(item.is_string() ? item : Text(spell_scalar(item)), level);
        out_.append(style_.key_separator);
      }
      const Value* member = is_dict ? value.dict().find(item) : &item;
      if (member == nullptr) item.reject("a key that equals itself");
      write(*member, level + 1);
    }
    if (!items.empty()) break_line(level);
    out_.append(is_dict ? "}" : "]");
  }

  void break_line(int level) {
    if (!style_.indent) return;
    Budget::spend(level);
    out_.append("\n");
    for (int i = 0; i < level; ++i) out_.append(*style_.indent);
  }

  const JsonStyle& style_;
  Text& out_;
};

}  // namespace

void print(const Value& value, Text& out) {
  if (value.is_string()) {
    out.append(value.text());
  } else if (!value.is(Kind::kUndefined)) {
    represent(value, out);
  }
}

Value to_string(const Value& value) {
  if (value.is_string()) return value;
  Text text;
  print(value, text);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonWriter(style, text).write(value, 0);
  return text;
}

Text format_percent(const Text& pattern, const Items& values) {
  const std::string_view bytes = pattern.view();
  Text out;
  size_t used = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = bytes.find('%', copied)) != std::string_view::npos; copied = at + 2) {
    Budget::spend(1);
    const std::string_view field = bytes.substr(at, 2);
    out.append(pattern, copied, field == "%%" ? at + 1 : at);
    if (field == "%%") continue;
    if (used == values.size()) fail("the format has more fields than values");
    const Value& value = values[used++];
    if (field == "%s") {
      print(value, out);
    } else if (field == "%r") {
      represent(value, out);
    } else if (field == "%d") {
      print(Value::from_integer(value.integer()), out);
    } else {
      fail("the format '{}' is not supported: only %s, %r and %d are", bytes);
    }
  }
  if (used < values.size()) fail("the format has fewer fields than values");
  out.append(pattern, copied);
  return out;
}

Text format_braces(const Text& pattern, Arguments& arguments) {
  Dict fields;
  size_t count = 0;
  for (const Value& value : arguments.take_positional_rest()) fields.set(Text(std::to_string(count++)), value);
  for (const auto& [name, value] : arguments.take_named_rest()) fields.set(name, value);

  const std::string_view bytes = pattern.view();
  Text out;
  size_t next = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = bytes.find_first_of("{}", copied)) != std::string_view::npos;) {
    Budget::spend(1);
    const bool doubled = at + 1 < bytes.size() && bytes[at + 1] == bytes[at];
    out.append(pattern, copied, doubled ? at + 1 : at);
    copied = at + 2;
    if (doubled) continue;
    const size_t close = bytes.find('}', at);
    if (close == at || close == std::string_view::npos) fail("the format '{}' has an unmatched brace", bytes);
    const Text name = close == at + 1 ? Text(std::to_string(next++)) : pattern.part(at + 1, close);
    const Value* value = fields.find(name);
    if (value == nullptr) fail("the format field '{{{}}}' is not supported or has no value", name.view());
    print(*value, out);
    copied = close + 1;
  }
  out.append(pattern, copied);
  return out;
}

}  // namespace nybble::jinja
