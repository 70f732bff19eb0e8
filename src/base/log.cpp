#include "base/log.h"

#include <cstdio>
#include <new>

#include "base/strings.h"

namespace nybble {

void log_line(std::string_view label, std::string_view message) {
  std::fputs(fmt::format("{}: {}\n", label, escape_controls(message)).c_str(), stderr);
}

const char* cause_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::bad_alloc&) {
    return kOutOfMemory.data();  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal.
  } catch (const std::exception& error) {
    return error.what();
  }
}

void log_failure(std::string_view what, const std::exception_ptr& failure) {
  try {
    log_line("error", fmt::format("{}: {}", what, cause_of(failure)));
  } catch (const std::bad_alloc&) {
    std::fputs("error: out of memory\n", stderr);
  }
}

}  // namespace nybble
