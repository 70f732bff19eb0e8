#include "text/reply/harmony.h"

#include <algorithm>
#include <array>
#include <utility>

namespace nybble {
namespace {

// No header is this long, so the model has left out <|message|>.
constexpr size_t kMaxHeaderBytes = 256;

constexpr std::string_view kSpaces = " \t\r\n";

void skip_spaces(std::string_view& text) { text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size())); }

bool take(std::string_view& text, std::string_view word) {
  skip_spaces(text);
  if (!text.starts_with(word)) return false;
  text.remove_prefix(word.size());
  return true;
}

struct Header {
  ReplyPart part = ReplyPart::kAnswer;
  std::string_view rest;  // after the last field that was understood
};

// Takes the fields in any order, and any number of times.
Header parse_header(std::string_view text) {
  bool analysis = false;
  bool final = false;
  bool has_recipient = false;
  for (;;) {
    if (take(text, "analysis")) {
      analysis = true;
      final = false;
    } else if (take(text, "final")) {
      final = true;
    } else if (take(text, "to=")) {
      has_recipient = true;
      text.remove_prefix(std::min(text.find_first_of(kSpaces), text.size()));
    } else if (!take(text, "assistant") && !take(text, "commentary")) {
      break;
    }
  }
  // A call to a tool is not meant for the user either.
  return {!final && (analysis || has_recipient) ? ReplyPart::kReasoning : ReplyPart::kAnswer, text};
}

class Harmony final : public Markup {
 public:
  Harmony(const Tokenizer& tokenizer, std::span<const int32_t> prompt)
      : tokenizer_(tokenizer),
        start_(*tokenizer.find("<|start|>")),
        channel_(*tokenizer.find("<|channel|>")),
        message_(*tokenizer.find("<|message|>")),
        end_(*tokenizer.find("<|end|>")) {
    // The prompt holds the start of the first header, if not more.
    const auto last_start = std::find(prompt.rbegin(), prompt.rend(), start_);
    if (last_start == prompt.rend()) return;
    std::for_each(last_start.base() - 1, prompt.end(), [&](int32_t id) { read(id); });
  }

  ReplyPiece read(int32_t id) override {
    if (id == start_ || id == end_) {
      ReplyPiece piece = end_turn();
      in_header_ = true;
      return piece;
    }
    if (id == channel_) {
      in_header_ = true;
      // Whatever stands in the place of the role must not hide the channel.
      header_.resize(header_.size() - parse_header(header_).rest.size());
    }
    const bool special = id == channel_ || id == message_ || tokenizer_.is_special(id);
    if (!in_header_) return {part_, special ? "" : std::string(tokenizer_.token_bytes(id))};
    if (id == message_) return start_body(false);
    header_ += special ? " " : tokenizer_.token_bytes(id);
    return header_.size() > kMaxHeaderBytes ? start_body(true) : ReplyPiece{part_};
  }

  ReplyPiece end_turn() override { return in_header_ ? start_body(true) : ReplyPiece{part_}; }

 private:
  // With no <|message|> between them, the body is whatever follows the header's fields.
  ReplyPiece start_body(bool keep_rest) {
    const std::string text = std::exchange(header_, {});
    const Header header = parse_header(text);
    in_header_ = false;
    part_ = header.part;
    // In a whole header, the recipient may also follow the content type.
    if (!keep_rest && header.rest.find(" to=") != std::string_view::npos) part_ = ReplyPart::kReasoning;
    return {part_, keep_rest ? std::string(header.rest) : "", true};
  }

  Tokenizer tokenizer_;
  int32_t start_;
  int32_t channel_;
  int32_t message_;
  int32_t end_;
  bool in_header_ = false;
  std::string header_;  // with a space for each special token
  ReplyPart part_ = ReplyPart::kAnswer;
};

}  // namespace

bool speaks_harmony(const Tokenizer& tokenizer) {
  constexpr std::array kMarks = {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"};
  return std::ranges::all_of(kMarks, [&](const char* mark) { return tokenizer.find(mark).has_value(); });
}

std::unique_ptr<Markup> harmony_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt) {
  return speaks_harmony(tokenizer) ? std::make_unique<Harmony>(tokenizer, prompt) : nullptr;
}

}  // namespace nybble
