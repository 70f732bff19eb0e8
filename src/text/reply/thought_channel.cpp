#include "text/reply/thought_channel.h"

#include <algorithm>
#include <utility>

#include "text/reply/calls/syntaxes.h"
#include "text/reply/tag_reader.h"

namespace nybble {
namespace {

class ThoughtChannel final : public Markup {
 public:
  ThoughtChannel(const Tokenizer& tokenizer, std::span<const int32_t> prompt, bool has_calls) {
    if (has_calls) tags_.push_back(kGemmaCallBegin);
    // A tag before the last special token belongs to an earlier turn.
    const TagReader reader(tokenizer, tags_);
    const auto last = std::find_if(prompt.rbegin(), prompt.rend(),
                                   [&](int32_t id) { return reader.is_tag(id) || tokenizer.is_special(id); });
    if (last == prompt.rend() || tokenizer.token_bytes(*last) != kChannelBegin) return;
    place_ = Place::kName;
    for (auto id = last.base(); id != prompt.end() && place_ == Place::kName; ++id)
      read_name(tokenizer.token_bytes(*id));
  }

  std::span<const std::string_view> tags() const override { return tags_; }

  ReplyPiece read_tag(std::string_view tag) override {
    const bool was_answering = place_ == Place::kAnswer;
    name_.clear();
    place_ = tag == kChannelBegin ? Place::kName : Place::kAnswer;
    after_tag_ = tag == kChannelEnd && (after_tag_ || !was_answering);
    if (tag == kGemmaCallBegin) return read_text(tag);
    return {in_reasoning() ? ReplyPart::kReasoning : ReplyPart::kAnswer, "", tag == kChannelBegin};
  }

  ReplyPiece read_text(std::string_view bytes) override {
    if (place_ == Place::kName) return {ReplyPart::kReasoning, read_name(bytes)};
    if (after_tag_) {
      bytes.remove_prefix(std::min(bytes.find_first_not_of("\r\n"), bytes.size()));
      after_tag_ = bytes.empty();
    }
    return {in_reasoning() ? ReplyPart::kReasoning : ReplyPart::kAnswer, std::string(bytes)};
  }

  ReplyPiece end_turn() override { return {}; }

  // The channel's name is markup, and so is not counted as reasoning.
  bool in_reasoning() const override { return place_ == Place::kReasoning; }

 private:
  enum class Place { kAnswer, kName, kReasoning };

  // Returns the reasoning after the name, or all that came if the model left the name out.
  std::string read_name(std::string_view bytes) {
    name_ += bytes;
    if (name_.size() < kChannelName.size() && kChannelName.starts_with(name_)) return {};
    place_ = Place::kReasoning;
    if (name_.starts_with(kChannelName)) name_.erase(0, kChannelName.size());
    return std::exchange(name_, {});
  }

  std::vector<std::string_view> tags_ = {kChannelBegin, kChannelEnd};
  Place place_ = Place::kAnswer;
  std::string name_;
  bool after_tag_ = false;
};

}  // namespace

std::unique_ptr<Markup> thought_channel_markup(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                                               bool has_calls) {
  return std::make_unique<ThoughtChannel>(tokenizer, prompt, has_calls);
}

}  // namespace nybble
