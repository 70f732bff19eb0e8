#pragma once

// Other ways to say the same conversation, which make_chat_prompt tries when a template leaves part of it out or
// raises an error. Each takes a template's variables, whose messages have a role and a content, and returns whether it
// changed them.

#include "base/json.h"

namespace nybble {

bool is_instruction(const Json& message);

// The system and developer messages before the first reply become one system message at the start.
bool join_instructions(Json& request);

// One after the first reply joins the user's or the tool's message beside it. So the start of the prompt stays the same
// from turn to turn.
bool embed_later_instructions(Json& request);

// The same for all of them.
bool embed_instructions(Json& request);

// A message with several calls becomes a message for each, followed by that call's result.
bool separate_calls(Json& request);

// The text of a message with calls becomes a message before them.
bool separate_text_from_calls(Json& request);

// The text of a message with calls is left out, for a template that has no place for it at all.
bool drop_text_beside_calls(Json& request);

// Ids become nine letters and digits, as Mistral's templates demand.
bool shorten_call_ids(Json& request);

// A result that answers no call becomes a message of the user's.
bool quote_unclaimed_results(Json& request);

// Neighbours of one role are joined and empty replies dropped. A turn of "..." stands in where one is still missing.
bool alternate_turns(Json& request);

// A conversation in which the user says nothing of their own starts with a turn of "...".
bool open_with_user_turn(Json& request);

// Each parameter keeps only a plain type and a description. The whole schema joins its tool's description.
bool simplify_tools(Json& request);

// Arguments become the text of their JSON.
bool spell_arguments(Json& request);

// Each content becomes a list of one text part.
bool wrap_content_in_parts(Json& request);

// The tools are listed as JSON at the start of the leading system message.
bool list_tools_in_instructions(Json& request);

}  // namespace nybble
