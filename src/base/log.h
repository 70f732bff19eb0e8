#pragma once

// Notes, warnings and errors on standard error, one line each. Every layer logs through these.

#include <fmt/core.h>

#include <exception>
#include <string_view>
#include <utility>

namespace nybble {

// Writes "LABEL: MESSAGE" to standard error as exactly one line, whatever characters the message holds.
void log_line(std::string_view label, std::string_view message);

inline constexpr std::string_view kOutOfMemory = "out of memory";

// The message of a std::exception, in words for bad_alloc. It lives as long as the exception.
const char* cause_of(const std::exception_ptr& failure);
// Writes "error: WHAT: CAUSE", unless memory is too short even for that.
void log_failure(std::string_view what, const std::exception_ptr& failure);

template <typename... Args>
void notice(fmt::format_string<Args...> message, Args&&... args) {
  log_line("note", fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void warning(fmt::format_string<Args...> message, Args&&... args) {
  log_line("warning", fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace nybble
