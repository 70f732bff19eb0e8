#pragma once

// Other ways to say the same conversation, which make_chat_prompt tries when a template leaves part of it out. Each
// takes a template's variables, whose messages have a role and a content, and returns whether it changed them.

#include "base/json.h"

namespace nybble {

bool is_instruction(const Json& message);

// All system and developer messages become one system message at the start.
bool join_instructions(Json& request);

// A message with several calls becomes a message for each, followed by that call's result.
bool separate_calls(Json& request);

// The text of a message with calls becomes a message before them.
bool separate_text_from_calls(Json& request);

// Each content becomes a list of one text part.
bool wrap_content_in_parts(Json& request);

// The tools are listed as JSON at the start of the leading system message.
bool list_tools_in_instructions(Json& request);

}  // namespace nybble
