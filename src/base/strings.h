#pragma once

// Small string helpers for settings and for messages to the user, used by every layer.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

std::string ascii_lower(std::string_view text);

// The items of a comma-separated list, trimmed, without the empty ones.
std::vector<std::string> split_list(std::string_view list);

std::string join(const std::vector<std::string>& items, std::string_view separator = ", ");

// Spells control characters as escapes, so that text from a file cannot forge a log line or drive the terminal.
std::string escape_controls(std::string_view text);

// Decimal units: "4.48 GB".
std::string format_bytes(uint64_t bytes);

}  // namespace nybble
