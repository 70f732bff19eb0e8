#pragma once

// The reasoning parser for models that think between two tags, as Qwen3 and DeepSeek-R1 do. ReplySplitter uses it as
// its Markup.

#include <array>
#include <memory>
#include <optional>
#include <span>

#include "text/reply/markup.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

struct TagPair {
  std::string_view open;
  std::string_view close;
};

// The second pair is MiniMax's, and the third Mistral's.
inline constexpr std::array<TagPair, 3> kThinkTagPairs = {
    {{"<think>", "</think>"}, {"<mm:think>", "</mm:think>"}, {"[THINK]", "[/THINK]"}}};

bool has_think_tokens(const Tokenizer& tokenizer);

// Reasoning between such tags, before the answer. Once the answer has begun, a tag is its text.
// `answer_opener` is a tag that ends the reasoning too, and belongs to the answer.
std::unique_ptr<Markup> think_tag_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                                         std::optional<std::string_view> answer_opener);

}  // namespace nybble
