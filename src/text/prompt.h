#pragma once

#include <string>
#include <vector>

namespace nybble {

// Whose text it is. Only the template's may become special tokens.
enum class Author { kTemplate, kUser };

struct PromptSpan {
  std::string text;
  Author author = Author::kUser;

  bool operator==(const PromptSpan&) const = default;
};

// The prompt is its spans joined. Their borders mean nothing to the tokenizer but where special tokens may stand.
using Prompt = std::vector<PromptSpan>;

}  // namespace nybble
