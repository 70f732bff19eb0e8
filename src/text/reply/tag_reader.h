#pragma once

// The first stage of ReplySplitter, which finds the tags of a Markup among the generated tokens.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/reply/tag_scanner.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

// Turns ids into tags and text. A tag that the vocabulary has as a token goes by its id, so that text which only spells
// it stays text. Any other tag goes by its spelling.
class TagReader {
 public:
  TagReader(const Tokenizer& tokenizer, std::span<const std::string_view> tags);

  bool is_tag(int32_t id) const;
  std::vector<Lexeme> read(int32_t id);
  // The start of a spelled tag that was held back.
  std::string flush() { return spelled_.flush(); }

 private:
  Tokenizer tokenizer_;
  std::vector<int32_t> tag_ids_;
  TagScanner spelled_;
};

// Whether the text of the prompt ends so, white space aside.
bool prompt_ends_with(const Tokenizer& tokenizer, std::span<const int32_t> prompt, std::string_view ending);

}  // namespace nybble
