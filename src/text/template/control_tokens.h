#pragma once

// Tells make_chat_prompt which added tokens are a chat template's markup. Tokenizers do not always mark them special:
// DeepSeek's turn markers and most families' <think> are ordinary added tokens.

#include <string>
#include <string_view>

#include "text/prompt.h"
#include "text/template/chat_template.h"

namespace nybble {

class ControlTokens {
 public:
  // `prompt` is what the template rendered. It shows the tokens that the template puts together from pieces.
  ControlTokens(const ChatTemplate& chat_template, const Prompt& prompt);

  // Whether this added token stays ordinary text where the author spells it.
  bool stays_text(std::string_view token, Author author) const;

 private:
  bool is_markup(std::string_view token) const;
  bool is_built_around_a_role(std::string_view token) const;

  const ChatTemplate& template_;
  std::string rendered_;  // the template's distinct spans, each ended by a zero byte
};

}  // namespace nybble
