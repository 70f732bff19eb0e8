#include "text/tokenizer/text_stream.h"

#include <algorithm>
#include <utility>

#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

}  // namespace

TextStream::StopMatcher::StopMatcher(std::string text) : text_(std::move(text)), fallback_(text_.size() + 1) {
  for (size_t size = 1; size < text_.size(); ++size) fallback_[size + 1] = advance(fallback_[size], text_[size]);
}

size_t TextStream::StopMatcher::advance(size_t matched, char byte) const {
  while (matched > 0 && (matched == text_.size() || text_[matched] != byte)) matched = fallback_[matched];
  return text_[matched] == byte ? matched + 1 : 0;
}

TextStream::TextStream(const Tokenizer& tokenizer, std::vector<std::string> stop_strings, bool skip_special_tokens,
                       bool include_stop_string)
    : tokenizer_(tokenizer), skip_special_tokens_(skip_special_tokens), include_stop_string_(include_stop_string) {
  for (std::string& text : stop_strings) {
    require_utf8(text, "a stop string");
    if (!text.empty()) matchers_.emplace_back(std::move(text));
  }
}

std::string TextStream::push(int32_t id) {
  return skip_special_tokens_ && tokenizer_.is_special(id) ? std::string() : push_bytes(tokenizer_.token_bytes(id));
}

std::string TextStream::push_bytes(std::string_view bytes) {
  if (stopped()) return {};
  undecoded_ += bytes;
  std::string_view rest = undecoded_;
  while (!rest.empty() && !stopped()) {
    const Utf8Start start = classify_utf8(rest);
    if (start.kind == Utf8Start::Kind::kIncomplete) break;
    append_character(start.kind == Utf8Start::Kind::kCharacter ? rest.substr(0, start.size) : kReplacementCharacter);
    rest.remove_prefix(start.size);
  }
  undecoded_.erase(0, undecoded_.size() - rest.size());
  size_t keep = 0;
  for (const StopMatcher& matcher : matchers_) keep = std::max(keep, matcher.matched());
  return release(stopped() || include_stop_string_ ? 0 : keep);
}

std::string TextStream::finish() {
  if (!undecoded_.empty() && !stopped()) append_character(kReplacementCharacter);
  undecoded_.clear();
  matchers_.clear();
  return release(0);
}

// Stop strings are valid UTF-8, so a match can begin and end only where a character does.
void TextStream::append_character(std::string_view character) {
  held_ += character;
  for (StopMatcher& matcher : matchers_) {
    for (const char byte : character) matcher.feed(byte);
    const bool complete = !ignores_stops_ && matcher.matched() == matcher.text().size();
    if (complete && matcher.matched() > stop_string_.size()) stop_string_ = matcher.text();
  }
  if (!include_stop_string_) held_.resize(held_.size() - stop_string_.size());
}

std::string TextStream::release(size_t keep) {
  std::string text = held_.substr(0, held_.size() - keep);
  held_.erase(0, text.size());
  return text;
}

}  // namespace nybble
