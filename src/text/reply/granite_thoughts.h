#pragma once

// Granite 3's markup of reasoning, for the ReplySplitter. None of it is a token.

#include <memory>

#include "text/reply/markup.h"

namespace nybble {

// Granite 3.2 opens a reply with "Here is my thought process:" and its answer with "Here is my response:". Granite 3.3
// puts them in <think> and <response>.
std::unique_ptr<Markup> granite_markup();

}  // namespace nybble
