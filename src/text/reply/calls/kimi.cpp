#include <optional>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

constexpr std::string_view kSectionEnd = "<|tool_calls_section_end|>";
constexpr std::string_view kCallBegin = "<|tool_call_begin|>";
constexpr std::string_view kArgumentsBegin = "<|tool_call_argument_begin|>";
constexpr std::string_view kCallEnd = "<|tool_call_end|>";

class KimiCalls final : public CallParser {
 public:
  explicit KimiCalls(ReplyWriter& writer)
      : CallParser(writer, {kKimiSectionBegin, kSectionEnd, kCallBegin, kArgumentsBegin, kCallEnd}) {}

 private:
  enum class Place { kText, kSection, kId, kArguments, kAfterCall };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kArguments) {
      if (arguments_->in_string()) return read_as_text(tag);
      writer().end_call();
    }
    if (place_ == Place::kId && tag == kArgumentsBegin && announce()) return;
    if (in_call() && (tag == kCallEnd || tag == kSectionEnd)) {
      place_ = tag == kCallEnd ? Place::kAfterCall : Place::kText;
      return;
    }
    if (place_ != Place::kSection || tag != kCallBegin) release_held();
    place_ = tag == kCallBegin ? Place::kId : tag == kKimiSectionBegin ? Place::kSection : Place::kText;
    id_.clear();
    if (place_ != Place::kText) {
      hold(tag);
    } else if (tag != kSectionEnd || !writer().has_calls()) {
      writer().write_answer(tag);
    }
  }

  void read_byte(char byte) override {
    if (place_ == Place::kArguments) return arguments_->read(byte);
    if (place_ == Place::kAfterCall && is_space(byte)) return;
    hold(byte);
    if (place_ == Place::kId && id_.size() < kMaxNameBytes) {
      id_ += byte;
    } else if (place_ != Place::kSection || !is_space(byte)) {
      release_held();
      place_ = Place::kText;
    }
  }

  // The id is the only carrier of the name.
  bool announce() {
    constexpr std::string_view kPrefix = "functions.";
    const std::string_view id = trim_spaces(id_);
    const size_t colon = id.find_last_not_of("0123456789");
    const bool numbered = colon != std::string_view::npos && id[colon] == ':';
    std::string_view name = numbered ? id.substr(0, colon) : id;
    if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
    if (!is_function_name(name)) return false;
    drop_held();
    writer().start_call(name, numbered ? id : "");
    arguments_.emplace(writer());
    place_ = Place::kArguments;
    return true;
  }

  bool in_call() const override { return place_ == Place::kArguments || place_ == Place::kAfterCall; }

  void reset(bool /*complete*/) override { place_ = Place::kText; }

  Place place_ = Place::kText;
  std::string id_;
  std::optional<ArgumentsReader> arguments_;
};

}  // namespace

std::unique_ptr<CallParser> kimi_calls(ReplyWriter& writer) { return std::make_unique<KimiCalls>(writer); }

}  // namespace nybble
