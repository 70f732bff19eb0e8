#include "text/reply/think_tags.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

struct TagPair {
  int32_t open;
  int32_t close;
};

class ThinkTags final : public Markup {
 public:
  ThinkTags(Tokenizer tokenizer, std::vector<TagPair> pairs, std::span<const int32_t> prompt)
      : tokenizer_(std::move(tokenizer)), pairs_(std::move(pairs)) {
    // A tag before the last special token belongs to an earlier turn, or to the user.
    const auto last = std::find_if(prompt.rbegin(), prompt.rend(), [&](int32_t id) {
      return closer_of(id) || closes(id) || tokenizer_.is_special(id);
    });
    if (last != prompt.rend()) awaited_ = closer_of(*last);
  }

  ReplyPiece read(int32_t id) override {
    if (!answering_ && (awaited_ ? id == awaited_ : closer_of(id) || closes(id))) {
      awaited_ = closer_of(id);
      after_tag_ = true;
      spaces_.clear();
      return {part(), "", true};
    }
    if (tokenizer_.is_special(id)) return {part()};
    std::string_view bytes = tokenizer_.token_bytes(id);
    if (after_tag_) {
      // Models set their tags on lines of their own.
      bytes.remove_prefix(std::min(bytes.find_first_not_of("\r\n"), bytes.size()));
      after_tag_ = bytes.empty();
    }
    if (awaited_ || answering_) return {part(), std::string(bytes)};
    spaces_ += bytes;
    answering_ = bytes.find_first_not_of(" \t\r\n") != std::string_view::npos;
    return answering_ ? end_turn() : ReplyPiece{};
  }

  ReplyPiece end_turn() override { return {ReplyPart::kAnswer, std::exchange(spaces_, {})}; }

 private:
  ReplyPart part() const { return awaited_ ? ReplyPart::kReasoning : ReplyPart::kAnswer; }

  std::optional<int32_t> closer_of(int32_t id) const {
    const auto pair = std::ranges::find(pairs_, id, &TagPair::open);
    return pair == pairs_.end() ? std::nullopt : std::optional(pair->close);
  }

  bool closes(int32_t id) const { return std::ranges::count(pairs_, id, &TagPair::close) > 0; }

  Tokenizer tokenizer_;
  std::vector<TagPair> pairs_;
  std::optional<int32_t> awaited_;  // the tag that will end the reasoning
  bool after_tag_ = false;
  bool answering_ = false;
  std::string spaces_;  // which start the answer, unless a tag follows them
};

}  // namespace

std::unique_ptr<Markup> think_tag_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt) {
  std::vector<TagPair> pairs;
  for (const char* name : {"think", "mm:think"}) {
    const std::optional<int32_t> open = tokenizer.find(fmt::format("<{}>", name));
    const std::optional<int32_t> close = tokenizer.find(fmt::format("</{}>", name));
    if (open && close) pairs.push_back({*open, *close});
  }
  return pairs.empty() ? nullptr : std::make_unique<ThinkTags>(tokenizer, std::move(pairs), prompt);
}

}  // namespace nybble
