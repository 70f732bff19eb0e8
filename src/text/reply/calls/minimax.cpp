#include <optional>
#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/calls/xml_arguments.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

constexpr std::string_view kInvokeBegin = "<invoke name=";
constexpr size_t kMaxTagBytes = 2 * kMaxNameBytes;

// Empty unless the tag is <invoke name="NAME">.
std::string_view invoked_function(std::string_view tag) {
  if (!tag.starts_with(kInvokeBegin)) return {};
  std::string_view name = trim_spaces(tag.substr(kInvokeBegin.size(), tag.size() - kInvokeBegin.size() - 1));
  if (name.size() > 1 && (name.front() == '"' || name.front() == '\'')) name = name.substr(1, name.size() - 2);
  return is_function_name(name) ? name : "";
}

class MiniMaxCalls final : public CallParser {
 public:
  // The marker is the only tag that counts by itself. The others are named because they may be special tokens.
  MiniMaxCalls(ReplyWriter& writer, ToolSchemas tools)
      : CallParser(writer, {kMiniMaxMarker, kToolCallBegin, kToolCallEnd}),
        tools_(std::move(tools)),
        arguments_(writer) {}

 private:
  enum class Place { kText, kBeforeCall, kCall, kAfterCall };

  void read_tag(std::string_view tag) override {
    if (tag != kMiniMaxMarker) return read_as_text(tag);
    if (xml_tag_) give_up_tag();
    xml_tag_.emplace();
  }

  void read_byte(char byte) override {
    if (!xml_tag_) return read_content(byte);
    *xml_tag_ += byte;
    if (xml_tag_->front() != '<' || xml_tag_->size() > kMaxTagBytes) return give_up_tag();
    if (byte != '>') return;
    read_xml_tag(*xml_tag_) ? xml_tag_.reset() : give_up_tag();
  }

  void read_content(char byte) {
    if (place_ == Place::kCall) return arguments_.write_text({&byte, 1});
    if (place_ == Place::kAfterCall && is_space(byte)) return;
    hold(byte);
    if (place_ == Place::kBeforeCall && is_space(byte)) return;
    release_held();
    place_ = Place::kText;
  }

  void give_up_tag() {
    for (const char byte : std::string(kMiniMaxMarker) + *xml_tag_) read_content(byte);
    xml_tag_.reset();
  }

  // False if the tag means nothing here.
  bool read_xml_tag(std::string_view tag) {
    if (const std::string_view function = invoked_function(tag); !function.empty()) {
      drop_held();
      arguments_.start_call(function, tools_.parameters(function));
      place_ = Place::kCall;
    } else if (place_ == Place::kCall) {
      read_tag_in_call(tag);
    } else if (tag == kToolCallBegin) {
      release_held();
      hold(kMiniMaxMarker);
      hold(tag);
      place_ = Place::kBeforeCall;
    } else if (tag == kToolCallEnd && place_ != Place::kBeforeCall && writer().has_calls()) {
      place_ = Place::kText;
    } else {
      return false;
    }
    return true;
  }

  void read_tag_in_call(std::string_view tag) {
    const bool closes = tag.starts_with("</");
    tag.remove_suffix(1);
    const std::string_view name = tag.substr(closes ? 2 : 1);
    if (!closes) return arguments_.open_element(name);
    // A parameter may have either of these names.
    if (arguments_.in_element(name) || (name != "invoke" && name != "tool_call")) return arguments_.close_element();
    arguments_.end_call();
    place_ = name == "invoke" ? Place::kAfterCall : Place::kText;
  }

  bool in_call() const override { return place_ == Place::kCall || place_ == Place::kAfterCall; }

  void reset(bool complete) override {
    if (xml_tag_ && !in_call()) give_up_tag();
    xml_tag_.reset();
    complete ? arguments_.end_call() : arguments_.abandon_call();
    place_ = Place::kText;
  }

  ToolSchemas tools_;
  XmlArguments arguments_;
  Place place_ = Place::kText;
  std::optional<std::string> xml_tag_;  // what has come since a marker, until its '>'
};

}  // namespace

std::unique_ptr<CallParser> minimax_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<MiniMaxCalls>(writer, tools);
}

}  // namespace nybble
