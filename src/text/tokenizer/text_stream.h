#pragma once

// The incremental detokenizer, with stop strings. ReplyWriter has one for each part of a reply, and an engine Request
// may carry one.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace nybble {

// Turns ids into text as they come. What it returns is valid UTF-8, and joined is the same however the bytes were cut
// into tokens. The text ends before the first stop string to be complete; of two that end together, before the longer.
class TextStream {
 public:
  // Empty stop strings are ignored. With `include_stop_string` the text ends after the stop string instead.
  TextStream(const Tokenizer& tokenizer, std::vector<std::string> stop_strings, bool skip_special_tokens = true,
             bool include_stop_string = false);

  // The text that is now safe to show. A split character, and what may become a stop string, are held back.
  std::string push(int32_t id);
  std::string push_bytes(std::string_view bytes);
  // What was held back, once no more ids will come.
  std::string finish();

  // While this is set, a stop string that becomes complete stays ordinary text.
  void ignore_stops(bool ignores) { ignores_stops_ = ignores; }

  bool stopped() const { return !stop_string_.empty(); }
  // The one that ended the text; empty if none did.
  const std::string& stop_string() const { return stop_string_; }

 private:
  // Knuth-Morris-Pratt search for one string.
  class StopMatcher {
   public:
    explicit StopMatcher(std::string text);
    void feed(char byte) { matched_ = advance(matched_, byte); }
    // How much of the string the bytes so far end in.
    size_t matched() const { return matched_; }
    const std::string& text() const { return text_; }

   private:
    size_t advance(size_t matched, char byte) const;

    std::string text_;
    std::vector<size_t> fallback_;  // by length matched: the longest shorter match that it ends in
    size_t matched_ = 0;
  };

  void append_character(std::string_view character);
  std::string release(size_t keep);

  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  bool include_stop_string_;
  bool ignores_stops_ = false;
  std::vector<StopMatcher> matchers_;
  std::string undecoded_;  // the start of a character
  std::string held_;
  std::string stop_string_;
};

}  // namespace nybble
