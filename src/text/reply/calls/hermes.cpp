#include <optional>

#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

class HermesCalls final : public CallParser {
 public:
  explicit HermesCalls(ReplyWriter& writer) : CallParser(writer, {kToolCallBegin, kToolCallEnd}) {}

 private:
  // Text after a call is junk if the closing tag follows, and else the answer.
  enum class Place { kText, kBeforeCall, kCall, kAfterCall, kTextAfterCall };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kCall && call_->in_string()) return read_as_text(tag);
    const bool closes_call = tag == kToolCallEnd && in_call();
    closes_call ? drop_held() : release_held();
    place_ = tag == kToolCallBegin ? Place::kBeforeCall : Place::kText;
    if (tag == kToolCallBegin) {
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
      if (is_call_separator(byte)) return;
      place_ = Place::kTextAfterCall;
    } else if (place_ == Place::kBeforeCall && !is_space(byte) && byte != '[') {
      release_held();
      place_ = Place::kText;
    }
    place_ == Place::kText ? write_answer(byte) : hold(byte);
  }

  bool in_call() const override {
    return place_ == Place::kAfterCall || place_ == Place::kTextAfterCall ||
           (place_ == Place::kCall && call_->announced());
  }

  void reset(bool /*complete*/) override { place_ = Place::kText; }

  Place place_ = Place::kText;
  std::optional<JsonCallReader> call_;
};

}  // namespace

std::unique_ptr<CallParser> hermes_calls(ReplyWriter& writer) { return std::make_unique<HermesCalls>(writer); }

}  // namespace nybble
