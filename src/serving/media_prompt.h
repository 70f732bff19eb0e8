#pragma once

// Puts pictures and sounds into a prompt: each family's markup, and a token for each row that an encoder will make.
// render_conversation(), the Python module's prompts and `nybble run` call it.

#include <span>

#include "serving/attachments.h"
#include "text/template/chat_prompt.h"

namespace nybble {

// make_chat_prompt() for messages whose texts hold the marks of these items. Fills in `spans`.
ChatPrompt make_media_chat_prompt(const ChatTemplate& chat_template, const Tokenizer& tokenizer, Json request,
                                  ChatPromptOptions options, std::span<const MediaItem> items,
                                  std::vector<MediaSpan>& spans);

// For a prompt that has its own markup, with a placeholder for each item, in order.
std::vector<int32_t> make_media_prompt(const Tokenizer& tokenizer, const std::string& text,
                                       std::span<const MediaItem> items, std::vector<MediaSpan>& spans);
std::vector<int32_t> make_media_prompt(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens,
                                       std::span<const MediaItem> items, std::vector<MediaSpan>& spans);

}  // namespace nybble
