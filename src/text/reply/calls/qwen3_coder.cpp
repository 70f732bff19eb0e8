#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/calls/xml_arguments.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

constexpr std::string_view kFunctionBegin = "<function=";
constexpr std::string_view kFunctionEnd = "</function>";
constexpr std::string_view kParameterBegin = "<parameter=";
constexpr std::string_view kParameterEnd = "</parameter>";

class Qwen3CoderCalls final : public CallParser {
 public:
  Qwen3CoderCalls(ReplyWriter& writer, ToolSchemas tools)
      : CallParser(writer,
                   {kToolCallBegin, kToolCallEnd, kFunctionBegin, kFunctionEnd, kParameterBegin, kParameterEnd}),
        tools_(std::move(tools)),
        arguments_(writer) {}

 private:
  enum class Place { kText, kBeforeFunction, kFunctionName, kFunction, kKey, kValue, kAfterFunction };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kValue) {
      // Values are not escaped. Only at the start of a line does another tag show that </parameter> was left out.
      const bool moves_on = owes_line_break_ && (tag == kParameterBegin || tag == kFunctionEnd);
      if (tag != kParameterEnd && !moves_on) return read_as_text(tag);
      arguments_.close_element();
    }
    name_.clear();
    if (arguments_.in_call() && (tag == kParameterBegin || tag == kParameterEnd)) {
      place_ = tag == kParameterBegin ? Place::kKey : Place::kFunction;
      return;
    }
    arguments_.end_call();
    if (in_call() && (tag == kFunctionEnd || tag == kToolCallEnd)) {
      place_ = tag == kFunctionEnd ? Place::kAfterFunction : Place::kText;
      return;
    }
    marked_ = place_ == Place::kBeforeFunction || in_call();
    if (place_ != Place::kBeforeFunction || tag != kFunctionBegin) release_held();
    place_ = tag == kFunctionBegin   ? Place::kFunctionName
             : tag == kToolCallBegin ? Place::kBeforeFunction
                                     : Place::kText;
    place_ == Place::kText ? writer().write_answer(tag) : hold(tag);
  }

  void read_byte(char byte) override {
    if (place_ == Place::kValue) return read_value(byte);
    if (place_ == Place::kKey) return read_key(byte);
    if (place_ == Place::kFunction || (place_ == Place::kAfterFunction && is_space(byte))) return;
    hold(byte);
    if (place_ == Place::kBeforeFunction && is_space(byte)) return;
    if (place_ == Place::kFunctionName && byte != '>' && name_.size() < kMaxNameBytes) {
      name_ += byte;
    } else if (place_ != Place::kFunctionName || byte != '>' || !announce()) {
      release_held();
      place_ = Place::kText;
    }
  }

  // Qwen3-Coder often leaves out <tool_call>. Then only a declared name tells a call from text.
  bool announce() {
    const std::string_view name = trim_spaces(name_);
    if (!is_function_name(name) || !(marked_ || tools_.declares(name))) return false;
    drop_held();
    arguments_.start_call(name, tools_.parameters(name));
    place_ = Place::kFunction;
    return true;
  }

  void read_key(char byte) {
    if (byte != '>') {
      name_ += byte;
      return;
    }
    arguments_.open_element(trim_spaces(name_));
    place_ = Place::kValue;
    starts_value_ = true;
    owes_line_break_ = false;
  }

  // One line break on each side of a value is markup.
  void read_value(char byte) {
    if (std::exchange(starts_value_, false) && byte == '\n') return;
    if (std::exchange(owes_line_break_, byte == '\n')) arguments_.write_text("\n");
    if (byte != '\n') arguments_.write_text({&byte, 1});
  }

  bool in_call() const override {
    return place_ == Place::kFunction || place_ == Place::kKey || place_ == Place::kValue ||
           place_ == Place::kAfterFunction;
  }

  void reset(bool complete) override {
    complete ? arguments_.end_call() : arguments_.abandon_call();
    place_ = Place::kText;
  }

  ToolSchemas tools_;
  XmlArguments arguments_;
  Place place_ = Place::kText;
  std::string name_;     // of the function or the parameter
  bool marked_ = false;  // whether the function stands inside <tool_call>
  bool starts_value_ = false;
  bool owes_line_break_ = false;
};

}  // namespace

std::unique_ptr<CallParser> qwen3_coder_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<Qwen3CoderCalls>(writer, tools);
}

}  // namespace nybble
