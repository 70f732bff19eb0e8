// Mistral's calls. The first byte after [TOOL_CALLS] tells a function's name from the older list of JSON objects.

#include <optional>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

constexpr std::string_view kCallsTag = "[TOOL_CALLS]";
constexpr std::string_view kIdTag = "[CALL_ID]";
constexpr std::string_view kArgumentsTag = "[ARGS]";

class MistralCalls final : public CallParser {
 public:
  explicit MistralCalls(ReplyWriter& writer) : CallParser(writer, {kCallsTag, kIdTag, kArgumentsTag}) {}

 private:
  // The model's own id is dropped: it need not be unique.
  enum class Place { kText, kAfterTag, kName, kId, kArguments, kBeforeObject, kObject, kAfterObject };

  void read_tag(std::string_view tag) override {
    const bool in_string =
        (place_ == Place::kArguments && arguments_.in_string()) || (place_ == Place::kObject && object_->in_string());
    if (in_string) return read_as_text(tag);
    if (tag != kCallsTag && (place_ == Place::kId || (place_ == Place::kName && announce()))) {
      place_ = tag == kIdTag ? Place::kId : Place::kArguments;
      return;
    }
    release_held();
    name_.clear();
    place_ = tag == kCallsTag ? Place::kAfterTag : Place::kText;
    place_ == Place::kText ? writer().write_answer(tag) : hold(tag);
  }

  void read_byte(char byte) override {
    if (place_ == Place::kAfterTag && !is_space(byte))
      place_ = byte == '[' || byte == '{' ? Place::kBeforeObject : Place::kName;
    // Some models leave out [ARGS].
    if (byte == '{' && (place_ == Place::kId || (place_ == Place::kName && announce()))) place_ = Place::kArguments;
    if (place_ == Place::kId) return;
    if (place_ == Place::kArguments) return read_arguments(byte);
    if (place_ == Place::kBeforeObject || place_ == Place::kObject || place_ == Place::kAfterObject)
      return read_list(byte);
    hold(byte);
    if (place_ == Place::kAfterTag) return;
    if (place_ == Place::kName && name_.size() < kMaxNameBytes) return name_.push_back(byte);
    release_held();
    place_ = Place::kText;
  }

  void read_arguments(char byte) {
    if (!has_arguments_ && is_space(byte)) return;
    has_arguments_ = true;
    const bool taken = arguments_.read(byte);
    if (taken) writer().write_arguments({&byte, 1});
    if (arguments_.finished()) place_ = Place::kText;
    if (!taken) write_answer(byte);
  }

  void read_list(char byte) {
    if (place_ == Place::kObject) {
      if (object_->read(byte)) return object_->announced() ? drop_held() : hold(byte);
      if (object_->announced()) drop_held();
      place_ = object_->announced() ? Place::kAfterObject : Place::kText;
    }
    if (place_ == Place::kAfterObject && is_call_separator(byte)) {
      if (byte == ']') place_ = Place::kText;
      return;
    }
    hold(byte);
    if (place_ != Place::kText && byte == '{') {
      object_.emplace(writer());
      place_ = Place::kObject;
    } else if (place_ != Place::kBeforeObject || (byte != '[' && !is_space(byte))) {
      release_held();
      place_ = Place::kText;
    }
  }

  bool announce() {
    const std::string_view name = trim_spaces(name_);
    if (!is_function_name(name)) return false;
    drop_held();
    writer().start_call(name);
    arguments_ = {};
    has_arguments_ = false;
    return true;
  }

  // Not inside JSON, where the '[' that a reply ends in is no start of a tag.
  bool in_call() const override { return place_ == Place::kId; }

  void reset(bool /*complete*/) override { place_ = Place::kText; }

  Place place_ = Place::kText;
  std::string name_;
  JsonValueScanner arguments_;
  bool has_arguments_ = false;
  std::optional<JsonCallReader> object_;
};

}  // namespace

std::unique_ptr<CallParser> mistral_calls(ReplyWriter& writer) { return std::make_unique<MistralCalls>(writer); }

}  // namespace nybble
