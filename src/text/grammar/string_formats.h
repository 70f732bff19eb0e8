#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nybble {

// A pattern for the usual spellings of a JSON Schema `format`. It matches nothing that the format forbids.
std::optional<std::string> format_pattern(std::string_view format);

// Whether the format only describes a value, such as "password" or "int32".
bool is_descriptive_format(std::string_view format);

}  // namespace nybble
