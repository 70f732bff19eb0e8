#pragma once

#include <string>
#include <vector>

#include "flags/flag.h"
#include "flags/serve_command.h"

namespace nybble::flags {

inline constexpr const char* kServePurpose = "Serve OpenAI's API; takes the flags of vllm serve";

// The flags that `serve` honours, among them those of every command that loads a model.
std::vector<Flag> declared_serve_flags();

std::string serve_help();

// Checks the values of honoured flags, each given once, and stores them.
void apply_serve_flags(const std::vector<GivenFlag>& flags, ServeCommand& command);

}  // namespace nybble::flags
