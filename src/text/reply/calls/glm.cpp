// GLM's calls: the function's name, and then keys and values in tags of their own. Values are not escaped.

#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/calls/xml_arguments.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

constexpr std::string_view kKeyBegin = "<arg_key>";
constexpr std::string_view kKeyEnd = "</arg_key>";
constexpr std::string_view kValueBegin = "<arg_value>";
constexpr std::string_view kValueEnd = "</arg_value>";

class GlmCalls final : public CallParser {
 public:
  GlmCalls(ReplyWriter& writer, ToolSchemas tools)
      : CallParser(writer, {kToolCallBegin, kToolCallEnd, kKeyBegin, kKeyEnd, kValueBegin, kValueEnd}),
        tools_(std::move(tools)),
        arguments_(writer) {}

 private:
  enum class Place { kText, kName, kCall, kKey, kValue };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kValue && (tag != kValueEnd || arguments_.in_json_string())) return read_as_text(tag);
    if (place_ == Place::kName && (tag == kKeyBegin || tag == kToolCallEnd)) announce();
    if (in_call() && tag != kToolCallBegin) return read_tag_in_call(tag);
    arguments_.end_call();
    release_held();
    name_.clear();
    place_ = tag == kToolCallBegin ? Place::kName : Place::kText;
    place_ == Place::kText ? writer().write_answer(tag) : hold(tag);
  }

  void read_tag_in_call(std::string_view tag) {
    place_ = Place::kCall;
    if (tag == kKeyBegin) {
      name_.clear();
      place_ = Place::kKey;
    } else if (tag == kValueBegin) {
      arguments_.open_element(trim_spaces(std::exchange(name_, {})));
      place_ = Place::kValue;
    } else if (tag == kValueEnd) {
      arguments_.close_element();
    } else if (tag == kToolCallEnd) {
      arguments_.end_call();
      place_ = Place::kText;
    }
  }

  void read_byte(char byte) override {
    if (place_ == Place::kValue) return arguments_.write_text({&byte, 1});
    if (place_ == Place::kKey) return name_.push_back(byte);
    if (place_ == Place::kCall) return;
    hold(byte);
    if (place_ == Place::kName && name_.size() < kMaxNameBytes) return name_.push_back(byte);
    release_held();
    place_ = Place::kText;
  }

  void announce() {
    const std::string_view name = trim_spaces(name_);
    if (!is_function_name(name)) return;
    drop_held();
    arguments_.start_call(name, tools_.parameters(name));
    place_ = Place::kCall;
  }

  bool in_call() const override { return arguments_.in_call(); }

  void reset(bool complete) override {
    complete ? arguments_.end_call() : arguments_.abandon_call();
    place_ = Place::kText;
  }

  ToolSchemas tools_;
  XmlArguments arguments_;
  Place place_ = Place::kText;
  std::string name_;  // of the function or the parameter
};

}  // namespace

std::unique_ptr<CallParser> glm_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<GlmCalls>(writer, tools);
}

}  // namespace nybble
