#include "text/reply/muse_messages.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/spaces.h"
#include "text/reply/tag_reader.h"

namespace nybble {
namespace {

constexpr std::string_view kMuseStart = "<|start|>";
constexpr std::string_view kMuseBody = "<|message|>";
constexpr std::array<std::string_view, 4> kMuseTags = {kMuseStart, kMuseBody, kMuseMessageEnd, "<|eot|>"};
constexpr std::string_view kAddress = "to=";
constexpr std::string_view kRole = "assistant";
constexpr size_t kMaxHeaderBytes = 2 * kMaxNameBytes;

bool may_become_address(std::string_view text) {
  if (!text.starts_with(kAddress)) return kAddress.starts_with(text);
  return text.size() < kMaxNameBytes && !is_space(text.back());
}

class MuseMessages final : public Markup {
 public:
  // The prompt holds the start of the first header, if not more.
  MuseMessages(const Tokenizer& tokenizer, std::span<const int32_t> prompt) {
    const auto last_start = std::find(prompt.rbegin(), prompt.rend(), tokenizer.find(kMuseStart));
    if (last_start == prompt.rend()) {
      in_header_ = prompt_ends_with(tokenizer, prompt, "<|start|>assistant");
      return;
    }
    TagReader reader(tokenizer, kMuseTags);
    for (const int32_t id : std::span(last_start.base() - 1, prompt.end())) {
      for (const auto& [bytes, is_tag] : reader.read(id)) is_tag ? read_tag(bytes) : read_text(bytes);
    }
    if (!in_header_) held_.clear();
  }

  std::span<const std::string_view> tags() const override { return kMuseTags; }

  ReplyPiece read_tag(std::string_view tag) override {
    if (tag != kMuseBody) {
      ReplyPiece piece = end_turn();
      in_header_ = true;
      return piece;
    }
    if (!in_header_ && !held_.starts_with(kAddress)) return end_turn();
    part_ = trim_spaces(held_).ends_with("to=self") ? ReplyPart::kReasoning : ReplyPart::kAnswer;
    held_.clear();
    in_header_ = false;
    return {part_, "", true};
  }

  ReplyPiece read_text(std::string_view bytes) override {
    ReplyPiece piece = {part_};
    for (const char byte : bytes) {
      held_ += byte;
      if (in_header_ && held_.size() > kMaxHeaderBytes) piece = end_turn();
      // The model may go from a body straight to the next recipient.
      while (!in_header_ && !may_become_address(held_)) {
        const size_t size = held_.starts_with(kAddress) ? held_.size() : 1;
        piece.bytes.append(held_, 0, size);
        held_.erase(0, size);
      }
    }
    return piece;
  }

  // Text that no <|message|> follows was no header, but the answer.
  ReplyPiece end_turn() override {
    std::string text = std::exchange(held_, {});
    if (!std::exchange(in_header_, false)) return {part_, std::move(text)};
    part_ = ReplyPart::kAnswer;
    if (text.starts_with(kRole)) text.erase(0, kRole.size());
    return {part_, is_blank(text) ? "" : std::move(text), true};
  }

  ReplyPiece cut_short() override { return in_header_ ? ReplyPiece{} : end_turn(); }

  bool in_reasoning() const override { return !in_header_ && part_ == ReplyPart::kReasoning; }

 private:
  bool in_header_ = false;
  std::string held_;  // the header, or the end of a body that may turn out to be one
  ReplyPart part_ = ReplyPart::kAnswer;
};

}  // namespace

bool speaks_muse(const Tokenizer& tokenizer) {
  return std::ranges::all_of(kMuseTags, [&](std::string_view tag) { return tokenizer.find(tag).has_value(); });
}

std::unique_ptr<Markup> muse_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt) {
  return std::make_unique<MuseMessages>(tokenizer, prompt);
}

}  // namespace nybble
