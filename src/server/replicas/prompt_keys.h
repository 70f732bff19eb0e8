#pragma once

// Hashes of the prefixes of a request's prompt, by which the Balancer knows where that prompt has been before. They are
// of the request's texts and not its tokens, so the front needs no tokenizer, and one reading serves every protocol.

#include <cstdint>
#include <vector>

#include "base/json.h"

namespace nybble::server {

struct PromptKey {
  uint64_t hash = 0;
  size_t bytes = 0;  // of the prefix

  bool operator==(const PromptKey&) const = default;
};

// From the shortest prefix to the longest; under 2,000 for any body. Two prompts with the same start share its keys.
std::vector<PromptKey> prompt_keys(const Json& body);

}  // namespace nybble::server
