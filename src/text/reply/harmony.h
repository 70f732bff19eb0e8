#pragma once

#include <memory>
#include <span>

#include "text/reply/markup.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

bool speaks_harmony(const Tokenizer& tokenizer);

// gpt-oss's messages: <|start|>ROLE<|channel|>CHANNEL<|message|>BODY<|end|>. Null for other vocabularies.
std::unique_ptr<Markup> harmony_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt);

}  // namespace nybble
