#pragma once

// The interface of a reasoning parser. ReplySplitter hands it tags and text, and learns which part of the reply each
// belongs to. Each syntax, such as harmony or think tags, implements it.

#include <span>
#include <string>
#include <string_view>

namespace nybble {

enum class ReplyPart { kAnswer, kReasoning, kArguments };

// What one tag, or some text, adds to a reply.
struct ReplyPiece {
  ReplyPart part = ReplyPart::kAnswer;
  std::string bytes;  // may end inside a character
  bool starts_message = false;
  std::string function;  // the one that is called, where a message of arguments starts
};

// Reads the tags by which one family of models marks the parts of a reply. No sequence is an error.
class Markup {
 public:
  virtual ~Markup() = default;

  virtual std::span<const std::string_view> tags() const = 0;
  virtual ReplyPiece read_tag(std::string_view tag) = 0;
  virtual ReplyPiece read_text(std::string_view bytes) = 0;
  // What was held back, once the model has ended its turn.
  virtual ReplyPiece end_turn() = 0;
  // The same where the reply was cut short. Half a header cannot be told from a body that lacks one, and is dropped.
  virtual ReplyPiece cut_short() { return {}; }

  virtual bool in_reasoning() const = 0;
};

}  // namespace nybble
