#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/error.h"
#include "cli/commands.h"

namespace nybble::cli {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

}  // namespace nybble::cli
