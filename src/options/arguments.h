#pragma once

// The first stage of parsing `serve`'s command line, for serve_command.cpp: it finds the flags, and does not yet look
// at their values.

#include <string>
#include <vector>

#include "options/flag_names.h"

namespace nybble::options {

// Groups words into flags and their values, as Python's argparse does for vLLM. MODEL comes back as --model.
std::vector<GivenFlag> read_arguments(const std::vector<std::string>& words, const FlagNames& names);

}  // namespace nybble::options
