#pragma once

// A flag of `serve`: how many values it takes, and whether it is honoured, ignored or refused. The stages of
// serve_command.cpp pass these to each other.

#include <string>
#include <string_view>
#include <vector>

namespace nybble::options {

enum class Arity { kSwitch, kOne, kOptional, kSeveral, kJsonObject, kJsonList };

enum class Treatment {
  kHonoured,
  kImplied,  // asks for what happens anyway
  kIgnored,  // with a notice
  kRefused,  // unless its value is neutral
};

struct Flag {
  std::string name;  // with its two dashes
  Arity arity = Arity::kOne;
  Treatment treatment = Treatment::kHonoured;
  std::vector<std::string> neutral_values;  // that mean the same as leaving the flag out
  std::string_view refusal;                 // the reason

  bool is_secret() const { return name == "--api-key" || name == "--hf-token"; }
};

// One use of a flag, on the command line or in a config file.
struct GivenFlag {
  const Flag* flag = nullptr;
  std::vector<std::string> values;  // a switch has "true" or "false"
  std::string key_path;             // ".a.b" of --flag.a.b
};

}  // namespace nybble::options
