#pragma once

// The exception for every failure that is not a bug, and fail(), which formats and throws it. All layers throw it, and
// the front doors turn it into a message and a status.

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace nybble {

// A failure that the user can act on. Its message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace nybble
