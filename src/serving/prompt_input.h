#pragma once

// The prompts of a request as tokens: reading them from a completion's body, and fitting them into the context.

#include <string>
#include <vector>

#include "serving/served_model.h"

namespace nybble {

struct PromptInput {
  std::vector<int32_t> tokens;
  std::string text;                    // only where it is returned
  std::vector<int32_t> reply_opening;  // of a chat: the markup that parsers and grammars start from
  bool came_as_ids = false;
  bool is_chat = false;
};

// A text, a list of token ids, or a list of either.
std::vector<PromptInput> read_prompts(const ServedModel& model, const Setting& prompt, bool add_special_tokens);

// Cuts the prompt as truncate_prompt_tokens and truncation_side ask, and fails unless it then leaves room for the
// reply.
void fit_prompt(const ServedModel& model, const Setting& body, int reply_tokens, PromptInput& prompt);

}  // namespace nybble
