#pragma once

// Decides how a model marks its reasoning and tool calls, from --reasoning-parser and --tool-call-parser or from the
// model itself. ServedModel asks at start-up.

#include <string_view>

#include "text/reply/syntax.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

// The parsers have vLLM's names, in any letter case; an unknown one is an error. An empty name means: choose from the
// vocabulary and the chat template's source, which may be empty.
ReplySyntax choose_syntax(const Tokenizer& tokenizer, std::string_view template_source,
                          std::string_view reasoning_parser, std::string_view tool_call_parser);

}  // namespace nybble
