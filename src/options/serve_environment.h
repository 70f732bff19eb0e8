#pragma once

// Reads vLLM's environment variables for parse_serve_command(). Callers hand the environment in, so the parser reads no
// global state.

#include "options/serve_command.h"

namespace nybble::options {

// Takes NAME=VALUE strings up to a null pointer, as in `environ`.
Environment read_environment(const char* const* entries);

// Fills in from VLLM_* variables what the flags left open, and names those that have no effect.
void apply_environment(const Environment& environment, ServeCommand& command);

}  // namespace nybble::options
