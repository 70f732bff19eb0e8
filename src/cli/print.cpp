#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/error.h"
#include "base/terminal.h"
#include "cli/commands.h"

namespace nybble::cli {

void print(std::string_view text) {
  const std::string shown = ::isatty(STDOUT_FILENO) != 0 ? escape_for_terminal(text) : std::string(text);
  if (std::fwrite(shown.data(), 1, shown.size(), stdout) != shown.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

}  // namespace nybble::cli
