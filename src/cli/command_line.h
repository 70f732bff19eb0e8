#pragma once

// Parses the program's arguments and runs the command that they name, for main(). Every error becomes one line and an
// exit status here.

#include <string>
#include <vector>

namespace nybble::cli {

// Returns the exit status: 0 done, 1 failed, 2 wrong usage.
int run_command_line(const std::vector<std::string>& arguments);

}  // namespace nybble::cli
