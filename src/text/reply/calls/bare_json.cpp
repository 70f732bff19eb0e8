#include <optional>
#include <utility>

#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

// Calls that are JSON objects at the start of the answer, or after a tag. Once other text has begun, JSON is text too.
class BareJsonCalls final : public CallParser {
 public:
  // With `tools`, JSON has to prove that it is a call to one of them.
  BareJsonCalls(ReplyWriter& writer, std::vector<std::string_view> tags, std::optional<ToolSchemas> tools)
      : CallParser(writer, std::move(tags)), tools_(std::move(tools)) {}

 private:
  enum class Place { kBeforeCall, kCall, kAfterCall, kText };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kCall && call_->in_string()) return read_as_text(tag);
    release_held();
    hold(tag);
    place_ = Place::kBeforeCall;
  }

  void read_byte(char byte) override {
    if (place_ == Place::kCall) {
      if (call_->read(byte)) return call_->announced() ? drop_held() : hold(byte);
      call_->announced() ? drop_held() : release_held();
      place_ = call_->announced() ? Place::kAfterCall : Place::kText;
    }
    if (place_ == Place::kAfterCall && is_call_separator(byte)) return;
    if (place_ == Place::kBeforeCall && (is_space(byte) || byte == '[')) return hold(byte);
    if (place_ != Place::kText && byte == '{') {
      call_.emplace(writer(), tools_ ? &*tools_ : nullptr);
      place_ = Place::kCall;
      return hold(byte);
    }
    place_ = Place::kText;
    hold(byte);
    release_held();
  }

  bool in_call() const override { return place_ == Place::kCall && call_->announced(); }

  void reset(bool /*complete*/) override { place_ = Place::kBeforeCall; }

  std::optional<ToolSchemas> tools_;
  Place place_ = Place::kBeforeCall;
  std::optional<JsonCallReader> call_;
};

}  // namespace

std::unique_ptr<CallParser> llama_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<BareJsonCalls>(writer, std::vector{kPythonTag}, tools);
}

std::unique_ptr<CallParser> forced_calls(ReplyWriter& writer) {
  return std::make_unique<BareJsonCalls>(writer, std::vector<std::string_view>{}, std::nullopt);
}

}  // namespace nybble
