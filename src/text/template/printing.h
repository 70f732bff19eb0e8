#pragma once

// Python's str(), json.dumps() and string formatting for template values, for the interpreter's output and for filters
// such as `tojson`.

#include <optional>

#include "text/template/arguments.h"
#include "text/template/value.h"

// Values as text. Quotes, brackets and numbers are the template's; an escape belongs to its character's author.
namespace nybble::jinja {

// Python's str().
void print(const Value& value, Text& out);
Value to_string(const Value& value);

// The options of json.dumps.
struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator{", "};
  Text key_separator{": "};
};

Text to_json(const Value& value, const JsonStyle& style);

// `pattern % values` with %s, %r and %d, and str.format with plain fields.
Text format_percent(const Text& pattern, const Items& values);
Text format_braces(const Text& pattern, Arguments& arguments);

}  // namespace nybble::jinja
