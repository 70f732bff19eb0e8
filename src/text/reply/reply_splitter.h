#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "text/reply/markup.h"
#include "text/tokenizer/text_stream.h"

namespace nybble {

// Valid UTF-8. Where both are filled, the reasoning came first.
struct ReplyText {
  std::string reasoning;
  std::string answer;
};

// Turns the ids of a reply into reasoning and answer as they come. It goes by ids, so text that only spells a tag
// stays text. Messages of one part are joined by a line break. Stop strings are looked for in the answer alone.
class ReplySplitter {
 public:
  // Everything is the answer.
  ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings);
  // The vocabulary tells the markup, and the end of the prompt where in it the reply starts.
  ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings, std::span<const int32_t> prompt);

  // Takes every id but the one that ends the turn.
  ReplyText push(int32_t id);

  enum class Ending { kEndOfTurn, kCutShort };
  // What was held back, once no more ids will come.
  ReplyText finish(Ending ending);

  // Whether a stop string has ended the answer.
  bool stopped() const { return answer_.stream.stopped(); }

 private:
  struct Outlet {
    std::string write(const ReplyPiece& piece);

    TextStream stream;
    bool inside_line = false;
    bool owes_break = false;
  };

  ReplyText route(const ReplyPiece& piece);

  std::unique_ptr<Markup> markup_;
  Outlet reasoning_;
  Outlet answer_;
};

}  // namespace nybble
