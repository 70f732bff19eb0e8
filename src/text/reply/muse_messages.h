#pragma once

// The markup of Muse-Glimmer's replies, for the ReplySplitter and for the grammars that must find the answer.

#include <memory>
#include <span>

#include "text/reply/markup.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

inline constexpr std::string_view kMuseMessageEnd = "<|eom|>";

bool speaks_muse(const Tokenizer& tokenizer);

// A reply is a row of <|start|>assistant to=RECIPIENT<|message|>BODY<|eom|>. A message to "self" is reasoning. Any
// other is the answer, from which the parser of calls takes those to tools.
std::unique_ptr<Markup> muse_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt);

}  // namespace nybble
