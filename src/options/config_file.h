#pragma once

// Reads `serve --config FILE.yaml` into the same form as the command line, for serve_command.cpp, which merges the two.

#include <string>
#include <vector>

#include "options/flag_names.h"

namespace nybble::options {

// The file of --config: a YAML mapping from the names of long flags, without their dashes, to values.
std::vector<GivenFlag> read_config_file(const std::string& path, const FlagNames& names);

}  // namespace nybble::options
