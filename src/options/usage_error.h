#pragma once

// The error for wrong usage. The parsers of options/ throw it, and the program then exits with status 2.

#include "base/error.h"

namespace nybble::options {

// A command line that makes no sense, as opposed to one that asks for what cannot be done.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <typename... Args>
[[noreturn]] void fail_usage(fmt::format_string<Args...> message, Args&&... args) {
  throw UsageError(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace nybble::options
