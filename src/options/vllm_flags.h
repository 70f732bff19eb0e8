#pragma once

// The table of vLLM's flags, with what nybble does about each. flag_names.cpp looks names up in it, so that a launch
// line written for vLLM gets a note or a reason and not "unknown flag".

#include <string_view>
#include <vector>

#include "options/flag.h"

namespace nybble::options {

// The flags of `vllm serve` 0.35.
const std::vector<Flag>& vllm_flags();

// Flags of earlier releases, which live on in launch scripts.
const std::vector<Flag>& retired_vllm_flags();

struct FlagAlias {
  std::string_view alias;
  std::string_view name;
};
const std::vector<FlagAlias>& vllm_flag_aliases();

}  // namespace nybble::options
