#pragma once

// Reads the messages, tools and documents of a chat request into the shapes that templates expect, for
// read_conversation. Each function fails with the name of a field that is wrong or not supported.

#include "base/json.h"

namespace nybble {

// Each message gets a content that is one text, and calls whose arguments are objects.
Json read_messages(const Setting& list);
// Puts the messages as gpt-oss's template wants them.
void suit_harmony(Json& messages);

// These give an empty list for an absent one.
Json read_tools(const Setting& list);
Json read_documents(const Setting& list);

}  // namespace nybble
