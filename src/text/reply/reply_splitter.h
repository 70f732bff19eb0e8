#pragma once

// The entry to parsing a reply: detokenizing, stop strings, and the reasoning and tool-call parsers in one stream.
// serving/'s Generation has one for each choice, and `nybble run` one for each turn.

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/reply/reply_text.h"
#include "text/reply/syntax.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

struct ReplyOptions {
  ReplySyntax syntax;
  std::vector<std::string> stop_strings;  // looked for in the answer alone
  bool include_stop_string = false;
  bool skip_special_tokens = true;    // of those that are not markup
  std::shared_ptr<const Json> tools;  // as in a chat request, or null; gives the XML syntaxes their parameter types
  // A grammar makes the answer nothing but calls, in `syntax.forced`.
  bool forced_calls = false;
  int min_tokens = 0;  // in which no stop string counts
  // A grammar holds the answer to some form. Unless that form describes the calls too, the reply is calls or an answer.
  bool binds_answer = false;
  bool answer_holds_calls = false;
};

// Turns the ids of a reply into reasoning, answer and tool calls as they come. No sequence of ids is an error, and
// markup that turns out to be no call stays in the answer. Messages of one part are joined by a line break.
class ReplySplitter {
 public:
  // Everything is the answer.
  ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings);
  // The vocabulary tells the markup of reasoning. No call is parsed.
  ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings, std::span<const int32_t> prompt);
  // The end of the prompt tells where in the markup the reply starts. Of a chat's prompt, give only
  // ChatPrompt::reply_opening, which holds no text of a user's.
  ReplySplitter(const Tokenizer& tokenizer, ReplyOptions options, std::span<const int32_t> prompt);

  ReplySplitter(ReplySplitter&&) noexcept;
  ReplySplitter& operator=(ReplySplitter&&) noexcept;
  ~ReplySplitter();

  // Takes every id but the one that ends the turn.
  ReplyText push(int32_t id);

  enum class Ending { kEndOfTurn, kCutShort };
  // What was held back, once no more ids will come.
  ReplyText finish(Ending ending);

  // Whether a stop string has ended the answer.
  bool stopped() const { return !stop_string().empty(); }
  // The one that did; empty if none.
  const std::string& stop_string() const;
  // Without the tokens that open and close the reasoning.
  int reasoning_tokens() const;

 private:
  struct Stages;

  std::unique_ptr<Stages> stages_;
};

}  // namespace nybble
