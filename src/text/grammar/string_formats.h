#pragma once

// The regular expressions for JSON Schema's string formats, such as date-time and uuid, for the schema compiler.

#include <optional>
#include <string>
#include <string_view>

namespace nybble {

// A pattern for the usual spellings of a JSON Schema `format`. It matches nothing that the format forbids.
// Any format that has none is an annotation, as the standard allows.
std::optional<std::string> format_pattern(std::string_view format);

}  // namespace nybble
