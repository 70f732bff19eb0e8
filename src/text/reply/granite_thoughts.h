#pragma once

// Granite 3's markup of reasoning, for the ReplySplitter. None of it is a token.

#include <memory>

#include "text/reply/markup.h"

namespace nybble {

// Granite 3.2 opens a reply with "Here is my thought process:" and its answer with "Here is my response:". Granite 3.3
// puts them in <think> and <response>.
// `answer_opener`, unless it is empty, is a tag that ends the reasoning too, and belongs to the answer.
std::unique_ptr<Markup> granite_markup(std::string_view answer_opener);

}  // namespace nybble
