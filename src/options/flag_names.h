#pragma once

// Resolves a flag's name as vLLM does: aliases, prefixes, underscores and --no-. The readers of the command line and of
// the config file share it.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "options/flag.h"

namespace nybble::options {

// Every way to write the name of a flag of `serve`.
class FlagNames {
 public:
  struct Spelling {
    std::string text;
    const Flag* flag = nullptr;
    bool turns_off = false;
  };

  // `declared` must outlive this. Those of them that vLLM has too keep vLLM's arity.
  explicit FlagNames(const std::vector<Flag>& declared);

  // Takes a name with its dashes, or a prefix of a long one. An ambiguous prefix is a usage error.
  std::optional<Spelling> find(std::string name) const;

 private:
  std::vector<Spelling> vllm_;
  std::vector<Spelling> others_;  // apart, so that they make no prefix ambiguous that vLLM takes
};

// As much of an unknown flag as an error may repeat: the rest could be a key.
std::string printable_name(std::string_view word);

}  // namespace nybble::options
