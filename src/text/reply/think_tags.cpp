#include "text/reply/think_tags.h"

#include <algorithm>
#include <utility>

#include "text/reply/spaces.h"
#include "text/reply/tag_reader.h"

namespace nybble {
namespace {

bool has_tokens(const Tokenizer& tokenizer, const TagPair& pair) {
  return tokenizer.find(pair.open) && tokenizer.find(pair.close);
}

// Empty for anything but an opening tag.
std::string_view closer_of(std::string_view tag) {
  const auto pair = std::ranges::find(kThinkTagPairs, tag, &TagPair::open);
  return pair == kThinkTagPairs.end() ? "" : pair->close;
}

class ThinkTags final : public Markup {
 public:
  ThinkTags(const Tokenizer& tokenizer, std::span<const int32_t> prompt, std::optional<std::string_view> answer_opener)
      : answer_opener_(answer_opener) {
    const bool spelled = !has_think_tokens(tokenizer);
    for (const TagPair& pair : kThinkTagPairs) {
      if (spelled || has_tokens(tokenizer, pair)) tags_.insert(tags_.end(), {pair.open, pair.close});
      if (spelled && prompt_ends_with(tokenizer, prompt, pair.open)) awaited_ = pair.close;
    }
    if (!spelled) {
      // A tag before the last special token belongs to an earlier turn.
      const TagReader reader(tokenizer, tags_);
      const auto last = std::find_if(prompt.rbegin(), prompt.rend(),
                                     [&](int32_t id) { return reader.is_tag(id) || tokenizer.is_special(id); });
      if (last != prompt.rend() && reader.is_tag(*last)) awaited_ = closer_of(tokenizer.token_bytes(*last));
    }
    if (answer_opener) tags_.push_back(*answer_opener);
  }

  std::span<const std::string_view> tags() const override { return tags_; }

  ReplyPiece read_tag(std::string_view tag) override {
    if (tag == answer_opener_) {
      if (in_reasoning()) overdue_ = std::exchange(awaited_, {});
      return read_text(tag);
    }
    if (tag == overdue_) {
      overdue_ = {};
      return {};
    }
    if (answering_ || (in_reasoning() && tag != awaited_)) return read_text(tag);
    awaited_ = closer_of(tag);
    after_tag_ = true;
    spaces_.clear();
    return {part(), "", true};
  }

  ReplyPiece read_text(std::string_view bytes) override {
    if (after_tag_) {
      // Models set their tags on lines of their own.
      bytes.remove_prefix(std::min(bytes.find_first_not_of("\r\n"), bytes.size()));
      after_tag_ = bytes.empty();
    }
    if (in_reasoning() || answering_) return {part(), std::string(bytes)};
    spaces_ += bytes;
    answering_ = !is_blank(bytes);
    return answering_ ? end_turn() : ReplyPiece{};
  }

  ReplyPiece end_turn() override { return {ReplyPart::kAnswer, std::exchange(spaces_, {})}; }

  bool in_reasoning() const override { return !awaited_.empty(); }

 private:
  ReplyPart part() const { return in_reasoning() ? ReplyPart::kReasoning : ReplyPart::kAnswer; }

  std::optional<std::string_view> answer_opener_;
  std::vector<std::string_view> tags_;
  std::string_view awaited_;  // the tag that will end the reasoning
  std::string_view overdue_;  // that tag, where a call has ended it instead
  bool after_tag_ = false;
  bool answering_ = false;
  std::string spaces_;  // which start the answer, unless a tag follows them
};

}  // namespace

bool has_think_tokens(const Tokenizer& tokenizer) {
  return std::ranges::any_of(kThinkTagPairs, [&](const TagPair& pair) { return has_tokens(tokenizer, pair); });
}

std::unique_ptr<Markup> think_tag_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                                         std::optional<std::string_view> answer_opener) {
  return std::make_unique<ThinkTags>(tokenizer, prompt, answer_opener);
}

}  // namespace nybble
