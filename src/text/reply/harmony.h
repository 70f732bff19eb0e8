#pragma once

// The reader of harmony, gpt-oss's format for replies, which carries reasoning, answer and tool calls alike.
// ReplySplitter uses it as its Markup.

#include <memory>
#include <span>

#include "text/reply/markup.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

bool speaks_harmony(const Tokenizer& tokenizer);

// gpt-oss's messages: <|start|>ROLE<|channel|>CHANNEL<|message|>BODY<|end|>. With `parse_calls`, one that is addressed
// to=functions.NAME is a call. Any other that has a recipient, such as python, counts as reasoning.
std::unique_ptr<Markup> harmony_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt, bool parse_calls);

}  // namespace nybble
