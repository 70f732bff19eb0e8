#pragma once

// The markup by which a reply gets from its reasoning to its answer, as sequences of tokens for each syntax.
// Constraints follow it to know where the grammar starts, and the thinking budget to close the reasoning.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/grammar/token_index.h"
#include "text/reply/syntax.h"

namespace nybble {

// Where a reply stands on its way to the answer, and by which markup it may go on.
struct ReplyStage {
  enum class Kind {
    kMarkup,     // a route must be taken
    kUndecided,  // a route may be taken, or the answer may start
    kReasoning,  // any text, until a route is taken
    kAnswer,
  };
  struct Route;

  Kind kind = Kind::kAnswer;
  std::vector<Route> routes;
  bool after_tag = false;  // models set their tags on lines of their own

  // Moves along the routes that start with the token. If none does, returns false and stays.
  bool follow(int32_t token);
};

struct ReplyStage::Route {
  std::vector<int32_t> tokens;  // not empty
  ReplyStage destination;
};

// Watches for the tag with which a model may go from its reasoning straight to a call. As for the parsers, a tag that
// is a token goes by its id, and any other by its spelling.
class CallOpener {
 public:
  CallOpener() = default;
  CallOpener(ToolSyntax syntax, const TokenIndex& index);

  // If the token completes the tag, the text from the tag's start on.
  std::optional<std::string> read(int32_t token);

 private:
  const Tokenizer* tokenizer_ = nullptr;
  std::string_view tag_;
  std::optional<int32_t> token_;
  std::string tail_;
};

// The stage at the end of the prompt. Of a chat's prompt, give only ChatPrompt::reply_opening.
ReplyStage first_stage(ReasoningSyntax syntax, const TokenIndex& index, std::span<const int32_t> prompt);

}  // namespace nybble
