#pragma once

// Tests and trimming for white space, which the parsers of replies share.

#include <algorithm>
#include <string_view>

namespace nybble {

// White space as JSON has it.
inline constexpr std::string_view kSpaces = " \t\r\n";

inline bool is_space(char byte) { return kSpaces.find(byte) != std::string_view::npos; }

inline bool is_blank(std::string_view text) { return std::ranges::all_of(text, is_space); }

inline std::string_view trim_spaces(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

}  // namespace nybble
