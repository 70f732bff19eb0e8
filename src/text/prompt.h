#pragma once

// A rendered conversation, as chat templates hand it to the tokenizer.

#include <cstdint>
#include <string>
#include <vector>

namespace nybble {

// Whose text it is. Only the template's may become special tokens. The content of an assistant's message is the user's
// too, unless the maker of the prompt says that it may hold the tags of a reply.
enum class Author { kTemplate, kUser, kAssistant };

struct PromptSpan {
  std::string text;
  Author author = Author::kUser;
  uint32_t source = 0;  // the number of the part of the request that it came from, if that was tracked

  bool operator==(const PromptSpan&) const = default;
};

// The prompt is its spans joined. Their borders mean nothing to the tokenizer but where markup may stand.
using Prompt = std::vector<PromptSpan>;

}  // namespace nybble
