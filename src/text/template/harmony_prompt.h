#pragma once

// gpt-oss's prompts, as the openai-harmony library writes them. The model was trained on those, and its published
// template differs: it quotes results, shows one call of a turn, and fails on ordinary schemas. make_chat_prompt calls
// this in the place of that template.

#include "text/template/chat_template.h"

namespace nybble {

// As ChatTemplate::render, for messages that pair_results_with_calls() has ordered. Arguments that are text are shown
// as they are. The template still writes the system message, with the identity, the date and the reasoning effort.
Prompt render_harmony(const ChatTemplate& chat_template, const Json& request, const TrackedValues& tracked);

}  // namespace nybble
