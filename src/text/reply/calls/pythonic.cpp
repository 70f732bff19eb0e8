// Calls as a Python list at the start of the answer. No tag marks them, so each is held until it has proved to be a
// call to a declared function, and then comes whole.

#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/python_literals.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

// Llama 4 may put these around the list.
constexpr std::string_view kPythonBegin = "<|python_start|>";
constexpr std::string_view kPythonEnd = "<|python_end|>";

class PythonicCalls final : public CallParser {
 public:
  PythonicCalls(ReplyWriter& writer, ToolSchemas tools)
      : CallParser(writer, {kPythonBegin, kPythonEnd}), tools_(std::move(tools)) {}

 private:
  enum class Place { kStart, kName, kArguments, kAfterCall, kText };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kArguments && scanner_.in_string()) read_as_text(tag);
  }

  void read_byte(char byte) override {
    if (place_ == Place::kAfterCall && (is_space(byte) || byte == ',' || byte == ']')) {
      if (!is_space(byte)) place_ = byte == ',' ? Place::kName : Place::kText;
      return;
    }
    if (place_ == Place::kName && byte == ']' && text_.empty() && writer().has_calls()) {
      drop_held();
      place_ = Place::kText;
      return;
    }
    hold(byte);
    if (may_be_call(byte)) return;
    release_held();
    place_ = Place::kText;
  }

  bool may_be_call(char byte) {
    if (place_ == Place::kName) return read_name(byte);
    if (place_ == Place::kArguments) return read_arguments(byte);
    if (place_ != Place::kStart) return false;
    if (byte == '[') place_ = Place::kName;
    return byte == '[' || is_space(byte);
  }

  bool read_name(char byte) {
    if (is_space(byte)) return text_.empty();
    if (byte != '(') {
      text_ += byte;
      return byte != ']' && text_.size() <= kMaxNameBytes;
    }
    name_ = std::exchange(text_, {});
    scanner_ = {};
    place_ = Place::kArguments;
    return is_function_name(name_) && tools_.allows(name_);
  }

  bool read_arguments(char byte) {
    text_ += byte;
    if (!scanner_.ends_at(byte)) return true;
    const std::optional<std::string> json = python_arguments_to_json(std::exchange(text_, {}));
    if (!json) return false;
    drop_held();
    writer().start_call(name_);
    writer().write_arguments(*json);
    place_ = Place::kAfterCall;
    return true;
  }

  bool in_call() const override { return false; }

  void reset(bool /*complete*/) override {
    place_ = Place::kStart;
    text_.clear();
  }

  ToolSchemas tools_;
  Place place_ = Place::kStart;
  std::string text_;  // of the name or of the arguments
  std::string name_;
  PythonCallScanner scanner_;
};

}  // namespace

std::unique_ptr<CallParser> pythonic_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<PythonicCalls>(writer, tools);
}

}  // namespace nybble
