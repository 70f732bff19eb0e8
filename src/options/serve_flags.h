#pragma once

// Declares the flags that `serve` honours and stores their values, for serve_command.cpp. `serve --help` comes from the
// same declarations.

#include <string>
#include <vector>

#include "options/flag.h"
#include "options/serve_command.h"

namespace nybble::options {

inline constexpr const char* kServePurpose = "Serve OpenAI's API; takes the flags of vllm serve";

// The flags that `serve` honours, among them those of every command that loads a model.
std::vector<Flag> declared_serve_flags();

std::string serve_help();

struct EngineFlag {
  std::vector<std::string> names;  // the long one first
  Arity arity = Arity::kOne;
  std::string description;  // empty unless it is honoured
};
// The flags that a program with an engine of its own offers: ours and vLLM's, without those that concern HTTP.
std::vector<EngineFlag> engine_flags();

// Checks the values of honoured flags, each given once, and stores them.
void apply_serve_flags(const std::vector<GivenFlag>& flags, ServeCommand& command);

}  // namespace nybble::options
