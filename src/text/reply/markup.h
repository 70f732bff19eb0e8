#pragma once

#include <cstdint>
#include <string>

namespace nybble {

enum class ReplyPart { kAnswer, kReasoning };

// What one token adds to a reply.
struct ReplyPiece {
  ReplyPart part = ReplyPart::kAnswer;
  std::string bytes;  // may end inside a character
  bool starts_message = false;
};

// Reads the tokens by which one family of models marks the parts of a reply. No sequence of tokens is an error.
class Markup {
 public:
  virtual ~Markup() = default;

  virtual ReplyPiece read(int32_t id) = 0;
  // What was held back, once the model has ended its turn.
  virtual ReplyPiece end_turn() { return {}; }
};

}  // namespace nybble
