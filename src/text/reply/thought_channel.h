#pragma once

// Gemma 4's markup of reasoning, for the ReplySplitter and for the grammars that must find where an answer starts.

#include <memory>
#include <span>

#include "text/reply/markup.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

inline constexpr std::string_view kChannelBegin = "<|channel>";
inline constexpr std::string_view kChannelName = "thought\n";
inline constexpr std::string_view kChannelEnd = "<channel|>";

// Reasoning stands between <|channel>thought and <channel|>, anywhere in a reply. With `has_calls`, the start of a call
// ends it too.
std::unique_ptr<Markup> thought_channel_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                                               bool has_calls);

}  // namespace nybble
