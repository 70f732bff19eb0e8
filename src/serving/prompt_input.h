#pragma once

// A prompt as tokens, and how make_job() fits one into the context.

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
  std::vector<MediaSpan> media;
};

// How a long prompt is cut. By default it is not.
struct Truncation {
  std::optional<int64_t> max_tokens;
  bool fits_context = false;  // keep as many as leave room for the reply
  bool cuts_end = false;      // and not the start
  int kept_at_end = 0;        // tokens that such a cut spares, like those that the tokenizer adds
};

// Truncates the prompt, and fails unless it then leaves room for the reply.
void fit_prompt(const ServedModel& model, const Truncation& truncation, int reply_tokens, PromptInput& prompt);

}  // namespace nybble
