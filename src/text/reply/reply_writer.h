#pragma once

// The last stage of ReplySplitter. The parsers write bytes to it, and it holds back split characters and possible stop
// strings.

#include <string>
#include <string_view>

#include "text/reply/reply_text.h"
#include "text/tokenizer/text_stream.h"

namespace nybble {

// Collects what the parsers find, as valid UTF-8. Once a stop string has ended the answer, it takes nothing more.
class ReplyWriter {
 public:
  // With `expect_calls`, white space is held back while it may turn out only to surround calls.
  ReplyWriter(const Tokenizer& tokenizer, TextStream answer, bool expect_calls);

  // Messages of one part are joined by a line break.
  void start_message();
  void write_reasoning(std::string_view bytes);
  void write_answer(std::string_view bytes);

  // The name and the id are valid UTF-8.
  void start_call(std::string_view name, std::string_view id = "");
  void write_arguments(std::string_view bytes);
  // A call that got no arguments gets {}.
  void end_call();

  // Releases what was held back.
  void finish();
  // What was written since the last time.
  ReplyText take();

  bool has_calls() const { return calls_ > 0; }
  TextStream& answer() { return answer_.stream; }

 private:
  struct Outlet {
    std::string write(std::string_view bytes);

    TextStream stream;
    bool inside_line = false;
    bool owes_break = false;
  };

  void add_arguments(std::string_view text);

  Outlet reasoning_;
  Outlet answer_;
  TextStream arguments_;
  bool holding_spaces_;
  std::string spaces_;
  int calls_ = 0;
  bool lacks_arguments_ = false;
  ReplyText text_;
};

}  // namespace nybble
