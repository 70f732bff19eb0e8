#include "base/log.h"

#include <cstdio>

#include "base/strings.h"

namespace nybble {

void log_line(std::string_view label, std::string_view message) {
  std::fputs(fmt::format("{}: {}\n", label, escape_controls(message)).c_str(), stderr);
}

}  // namespace nybble
