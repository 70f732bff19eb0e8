// Calls that are JSON objects after a tag: one to a tag as in Hermes, or a list of them.

#include <optional>
#include <utility>

#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

class TaggedJsonCalls final : public CallParser {
 public:
  // Each of the tags but `closer` opens calls. With `is_list`, they end at the list's bracket.
  TaggedJsonCalls(ReplyWriter& writer, std::vector<std::string_view> tags, std::string_view closer, bool is_list)
      : CallParser(writer, std::move(tags)), closer_(closer), is_list_(is_list) {}

 private:
  // Text after a call is junk if the closing tag follows, and else the answer.
  enum class Place { kText, kBeforeCall, kCall, kAfterCall, kTextAfterCall, kAfterList };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kCall && call_->in_string()) return read_as_text(tag);
    const bool closes_call = tag == closer_ && in_call();
    closes_call ? drop_held() : release_held();
    place_ = tag != closer_ ? Place::kBeforeCall : Place::kText;
    if (tag != closer_) {
      hold(tag);
    } else if (!closes_call) {
      writer().write_answer(tag);
    }
  }

  void read_byte(char byte) override {
    if (place_ == Place::kCall) {
      if (call_->read(byte)) return call_->announced() ? drop_held() : hold(byte);
      call_->announced() ? drop_held() : release_held();
      place_ = call_->announced() ? Place::kAfterCall : Place::kText;
    }
    if (byte == '{' && (place_ == Place::kBeforeCall || place_ == Place::kAfterCall)) {
      call_.emplace(writer());
      place_ = Place::kCall;
    } else if (place_ == Place::kAfterCall) {
      if (is_list_ && byte == ']') place_ = Place::kAfterList;
      if (is_call_separator(byte)) return;
      place_ = is_list_ ? Place::kText : Place::kTextAfterCall;
    } else if (place_ == Place::kAfterList) {
      if (is_space(byte)) return;
      place_ = Place::kText;
    } else if (place_ == Place::kBeforeCall && !is_space(byte) && byte != '[') {
      release_held();
      place_ = Place::kText;
    }
    place_ == Place::kText ? write_answer(byte) : hold(byte);
  }

  bool in_call() const override {
    return place_ == Place::kAfterCall || place_ == Place::kTextAfterCall || place_ == Place::kAfterList ||
           (place_ == Place::kCall && call_->announced());
  }

  void reset(bool /*complete*/) override { place_ = Place::kText; }

  std::string_view closer_;
  bool is_list_;
  Place place_ = Place::kText;
  std::optional<JsonCallReader> call_;
};

}  // namespace

std::unique_ptr<CallParser> hermes_calls(ReplyWriter& writer) {
  return std::make_unique<TaggedJsonCalls>(writer, std::vector{kToolCallBegin, kToolCallEnd}, kToolCallEnd, false);
}

// Granite 3.1 spells the tag without its bars.
std::unique_ptr<CallParser> granite_calls(ReplyWriter& writer) {
  const std::vector<std::string_view> tags = {"<|tool_call|>", kToolCallBegin, kToolCallEnd};
  return std::make_unique<TaggedJsonCalls>(writer, tags, tags.back(), true);
}

// The word comes from the template that vLLM gives Phi-4-mini, and the tokens from the model's own training.
std::unique_ptr<CallParser> phi_calls(ReplyWriter& writer) {
  const std::vector<std::string_view> tags = {"functools[", "<|tool_call|>", "<|/tool_call|>"};
  return std::make_unique<TaggedJsonCalls>(writer, tags, tags.back(), true);
}

std::unique_ptr<CallParser> nemotron_calls(ReplyWriter& writer) {
  const std::vector<std::string_view> tags = {"<TOOLCALL>", "</TOOLCALL>"};
  return std::make_unique<TaggedJsonCalls>(writer, tags, tags.back(), true);
}

}  // namespace nybble
