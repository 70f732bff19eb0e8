#include "text/reply/granite_thoughts.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "text/reply/spaces.h"

namespace nybble {
namespace {

constexpr std::string_view kResponseBegin = "<response>";
constexpr std::string_view kResponseEnd = "</response>";
// Three that open the reasoning, and three that close it. Quantized models may contract the verb.
constexpr std::array<std::string_view, 8> kGraniteTags = {"<think>",
                                                          "Here is my thought process:",
                                                          "Here's my thought process:",
                                                          "</think>",
                                                          "Here is my response:",
                                                          "Here's my response:",
                                                          kResponseBegin,
                                                          kResponseEnd};

class GraniteThoughts final : public Markup {
 public:
  explicit GraniteThoughts(std::string_view answer_opener) : answer_opener_(answer_opener) {
    if (!answer_opener.empty()) tags_.push_back(answer_opener);
  }

  std::span<const std::string_view> tags() const override { return tags_; }

  ReplyPiece read_tag(std::string_view tag) override {
    if (tag == answer_opener_) {
      place_ = Place::kAnswer;
      return read_text(tag);
    }
    const auto group = (std::ranges::find(kGraniteTags, tag) - kGraniteTags.begin()) / 3;
    if (place_ == Place::kStart && group == 0) {
      in_think_tags_ = tag == kGraniteTags.front();
      return begin(Place::kReasoning);
    }
    if (in_reasoning() && group == 1 && in_think_tags_ == tag.starts_with('<')) return begin(Place::kBeforeAnswer);
    if (tag == kResponseBegin && (place_ == Place::kStart || place_ == Place::kBeforeAnswer)) {
      in_response_ = true;
      return begin(Place::kAnswer);
    }
    if (tag == kResponseEnd && std::exchange(in_response_, false)) return {};
    return read_text(tag);
  }

  ReplyPiece read_text(std::string_view bytes) override {
    if (after_tag_) {
      bytes.remove_prefix(std::min(bytes.find_first_not_of(kSpaces), bytes.size()));
      after_tag_ = bytes.empty();
    }
    if (in_reasoning()) return {ReplyPart::kReasoning, std::string(bytes)};
    spaces_ += bytes;
    if (!is_blank(bytes)) place_ = Place::kAnswer;
    return place_ == Place::kAnswer ? end_turn() : ReplyPiece{};
  }

  ReplyPiece end_turn() override { return {ReplyPart::kAnswer, std::exchange(spaces_, {})}; }

  bool in_reasoning() const override { return place_ == Place::kReasoning; }

 private:
  enum class Place { kStart, kReasoning, kBeforeAnswer, kAnswer };

  ReplyPiece begin(Place place) {
    place_ = place;
    after_tag_ = true;
    spaces_.clear();
    return {in_reasoning() ? ReplyPart::kReasoning : ReplyPart::kAnswer, "", true};
  }

  std::string_view answer_opener_;
  std::vector<std::string_view> tags_ = {kGraniteTags.begin(), kGraniteTags.end()};
  Place place_ = Place::kStart;
  bool in_think_tags_ = false;
  bool in_response_ = false;
  bool after_tag_ = false;
  std::string spaces_;  // which start the answer, unless a tag follows them
};

}  // namespace

std::unique_ptr<Markup> granite_markup(std::string_view answer_opener) {
  return std::make_unique<GraniteThoughts>(answer_opener);
}

}  // namespace nybble
