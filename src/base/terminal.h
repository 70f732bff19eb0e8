#pragma once

// Makes text from a model, a checkpoint or a request harmless to a terminal. The commands call it for what they print,
// and escape_controls() for logs and errors.

#include <string>
#include <string_view>

namespace nybble {

// Spells out every control character (C0, DEL and C1) but those in `kept`, and every byte that is not UTF-8. A
// character that is cut short counts as such bytes, so the pieces of a stream cannot join into a control.
std::string escape_for_terminal(std::string_view text, std::string_view kept = "\n\t");

}  // namespace nybble
