#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace nybble {

// Writes "LABEL: MESSAGE" to standard error as exactly one line, whatever characters the message holds.
void log_line(std::string_view label, std::string_view message);

template <typename... Args>
void notice(fmt::format_string<Args...> message, Args&&... args) {
  log_line("note", fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void warning(fmt::format_string<Args...> message, Args&&... args) {
  log_line("warning", fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace nybble
