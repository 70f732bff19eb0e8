#include "text/reply/harmony.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/spaces.h"
#include "text/reply/tag_reader.h"

namespace nybble {
namespace {

constexpr std::string_view kStartTag = "<|start|>";
constexpr std::string_view kChannelTag = "<|channel|>";
constexpr std::string_view kConstrainTag = "<|constrain|>";
constexpr std::string_view kMessageTag = "<|message|>";
constexpr std::string_view kEndTag = "<|end|>";
constexpr std::array<std::string_view, 7> kTags = {kStartTag, kChannelTag, kConstrainTag, kMessageTag,
                                                   kEndTag,   "<|call|>",  "<|return|>"};

// No header is this long, so the model has left out <|message|>.
constexpr size_t kMaxChannelHeaderBytes = 256;

void skip_spaces(std::string_view& text) { text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size())); }

bool take(std::string_view& text, std::string_view word) {
  skip_spaces(text);
  if (!text.starts_with(word)) return false;
  text.remove_prefix(word.size());
  return true;
}

std::string_view leading_recipient(std::string_view text) { return text.substr(0, text.find_first_of(" \t\r\n{")); }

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
      text.remove_prefix(leading_recipient(text).size());
    } else if (!take(text, "assistant") && !take(text, "commentary")) {
      break;
    }
  }
  // A call to a tool is not meant for the user either.
  return {!final && (analysis || has_recipient) ? ReplyPart::kReasoning : ReplyPart::kAnswer, text};
}

class Harmony final : public Markup {
 public:
  Harmony(const Tokenizer& tokenizer, std::span<const int32_t> prompt, bool parse_calls) {
    read_prompt(tokenizer, prompt);
    // Only now, since a call whose name is in the prompt could not be announced.
    parse_calls_ = parse_calls;
  }

  std::span<const std::string_view> tags() const override { return kTags; }

  ReplyPiece read_tag(std::string_view tag) override {
    if (tag == kMessageTag) return in_header_ ? start_body(false) : ReplyPiece{part_};
    if (tag == kChannelTag) {
      in_header_ = true;
      note_function(header_);
      // Whatever stands in the place of the role must not hide the channel.
      header_.resize(header_.size() - parse_header(header_).rest.size());
    }
    if (tag == kChannelTag || tag == kConstrainTag) return read_text(in_header_ ? " " : "");
    ReplyPiece piece = end_turn();
    in_header_ = true;
    return piece;
  }

  ReplyPiece read_text(std::string_view bytes) override {
    if (!in_header_) return {part_, std::string(bytes)};
    const size_t taken = std::min(bytes.size(), kMaxChannelHeaderBytes - header_.size());
    header_ += bytes.substr(0, taken);
    if (taken == bytes.size()) return {part_};
    ReplyPiece piece = start_body(true);
    piece.bytes += bytes.substr(taken);
    return piece;
  }

  ReplyPiece end_turn() override { return in_header_ ? start_body(true) : ReplyPiece{part_}; }

  bool in_reasoning() const override { return !in_header_ && part_ == ReplyPart::kReasoning; }

 private:
  // The prompt holds the start of the first header, if not more.
  void read_prompt(const Tokenizer& tokenizer, std::span<const int32_t> prompt) {
    const auto last_start = std::find(prompt.rbegin(), prompt.rend(), tokenizer.find(kStartTag));
    if (last_start == prompt.rend()) {
      in_header_ = prompt_ends_with(tokenizer, prompt, "<|start|>assistant");
      return;
    }
    TagReader reader(tokenizer, kTags);
    for (const int32_t id : std::span(last_start.base() - 1, prompt.end())) {
      for (const auto& [bytes, is_tag] : reader.read(id)) is_tag ? read_tag(bytes) : read_text(bytes);
    }
  }

  // Of two recipients, the first counts.
  void note_function(std::string_view fields) {
    constexpr std::string_view kAddress = "to=functions.";
    const size_t address = fields.find(kAddress);
    if (!parse_calls_ || !function_.empty() || address == std::string_view::npos) return;
    const std::string_view name = leading_recipient(fields.substr(address + kAddress.size()));
    if (is_function_name(name)) function_ = name;
  }

  // With no <|message|> between them, the body is whatever follows the header's fields.
  ReplyPiece start_body(bool keep_rest) {
    const std::string text = std::exchange(header_, {});
    const Header header = parse_header(text);
    std::string_view body = keep_rest ? header.rest : "";
    in_header_ = false;
    part_ = header.part;
    // In a whole header, the recipient may also follow the content type.
    if (!keep_rest && header.rest.find(" to=") != std::string_view::npos) part_ = ReplyPart::kReasoning;
    note_function(std::string_view(text).substr(0, text.size() - body.size()));
    if (!function_.empty()) {
      part_ = ReplyPart::kArguments;
      take(body, "json");
    }
    return {part_, std::string(body), true, std::exchange(function_, {})};
  }

  bool parse_calls_ = false;
  bool in_header_ = false;
  std::string header_;  // with a space for each tag
  std::string function_;
  ReplyPart part_ = ReplyPart::kAnswer;
};

}  // namespace

bool speaks_harmony(const Tokenizer& tokenizer) {
  return std::ranges::all_of(std::array{kStartTag, kChannelTag, kMessageTag, kEndTag},
                             [&](std::string_view tag) { return tokenizer.find(tag).has_value(); });
}

std::unique_ptr<Markup> harmony_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt, bool parse_calls) {
  return std::make_unique<Harmony>(tokenizer, prompt, parse_calls);
}

}  // namespace nybble
