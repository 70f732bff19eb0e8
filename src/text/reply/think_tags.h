#pragma once

#include <memory>
#include <span>

#include "text/reply/markup.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

// Reasoning between <think> and </think>, or MiniMax's <mm:think> and </mm:think>, before the answer. Once the answer
// has begun, a tag is its text. Null if the vocabulary has neither pair.
std::unique_ptr<Markup> think_tag_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt);

}  // namespace nybble
