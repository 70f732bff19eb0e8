#pragma once

// A reply, or a stretch of one, split into reasoning, answer and tool calls. ReplySplitter returns it, and the
// protocols' writers spell it.

#include <string>
#include <vector>

namespace nybble {

// The first delta of a call has its whole name, and an id where the syntax carries one. Later ones have only more of
// the arguments' JSON text. Indices count from 0 without gaps.
struct ToolCallDelta {
  int index = 0;
  std::string id;
  std::string name;
  std::string arguments;
};

// Valid UTF-8. Where several are filled, the reasoning came first.
struct ReplyText {
  std::string reasoning;
  std::string answer;
  std::vector<ToolCallDelta> calls;
};

}  // namespace nybble
