// Calls that look like XML, with an element for the function and one for each parameter. Values are not escaped.

#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/calls/xml_arguments.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

// The tags that begin a function or a parameter go on with its name, up to a '>'.
struct ElementTags {
  std::string_view section_begin;
  std::string_view section_end;
  std::string_view function_begin;
  std::string_view function_end;
  std::string_view parameter_begin;
  std::string_view parameter_end;
  bool values_on_own_lines = false;
};

constexpr ElementTags kQwen = {kToolCallBegin, kToolCallEnd,   "<function=", "</function>",
                               "<parameter=",  "</parameter>", true};
constexpr ElementTags kMiniMaxTags = {
    "<minimax:tool_call>", "</minimax:tool_call>", "<invoke name=", "</invoke>", "<parameter name=", "</parameter>"};
constexpr ElementTags kAtem = {"<atem:function_calls>", "</atem:function_calls>", "<atem:invoke name=",
                               "</atem:invoke>",        "<atem:parameter name=",  "</atem:parameter>"};
constexpr ElementTags kSpacedDsml = {"<｜DSML｜ calls>",   "</｜DSML｜ calls>",         "<｜DSML｜ invoke name=",
                                     "</｜DSML｜ invoke>", "<｜DSML｜ parameter name=", "</｜DSML｜ parameter>"};

constexpr ElementTags dsml(std::string_view section_begin, std::string_view section_end) {
  return {section_begin,         section_end, "<｜DSML｜invoke name=", "</｜DSML｜invoke>", "<｜DSML｜parameter name=",
          "</｜DSML｜parameter>"};
}

struct NamedElement {
  std::string_view name;
  std::string_view attributes;
};

// From the rest of an opening tag, in which the name may be quoted.
NamedElement read_name(std::string_view text) {
  text = trim_spaces(text);
  const size_t end = text.starts_with('"') || text.starts_with('\'') ? text.find(text.front(), 1) : text.npos;
  return end == text.npos ? NamedElement{text} : NamedElement{text.substr(1, end - 1), text.substr(end + 1)};
}

class ElementCalls final : public CallParser {
 public:
  ElementCalls(ReplyWriter& writer, ToolSchemas tools, const ElementTags& tags)
      : CallParser(writer, {tags.section_begin, tags.section_end, tags.function_begin, tags.function_end,
                            tags.parameter_begin, tags.parameter_end}),
        tags_(tags),
        tools_(std::move(tools)),
        arguments_(writer) {}

 private:
  enum class Place { kText, kBeforeFunction, kFunctionName, kFunction, kKey, kValue, kAfterFunction };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kValue) {
      // Only at the start of a line does another tag show that the value's own was left out.
      const bool moves_on = owes_line_break_ && (tag == tags_.parameter_begin || tag == tags_.function_end);
      if ((tag != tags_.parameter_end && !moves_on) || (arguments_.in_json_string() && !owes_line_break_))
        return read_as_text(tag);
      arguments_.close_element();
    }
    name_.clear();
    if (arguments_.in_call() && (tag == tags_.parameter_begin || tag == tags_.parameter_end)) {
      place_ = tag == tags_.parameter_begin ? Place::kKey : Place::kFunction;
      return;
    }
    arguments_.end_call();
    if (in_call() && (tag == tags_.function_end || tag == tags_.section_end)) {
      place_ = tag == tags_.function_end ? Place::kAfterFunction : Place::kText;
      return;
    }
    marked_ = place_ == Place::kBeforeFunction || in_call();
    if (place_ != Place::kBeforeFunction || tag != tags_.function_begin) release_held();
    place_ = tag == tags_.function_begin  ? Place::kFunctionName
             : tag == tags_.section_begin ? Place::kBeforeFunction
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
    std::string_view name = read_name(name_).name;
    // Muse's template makes each function a namespace too, and so the model may write f.f for f.
    const std::string_view half = name.substr(0, name.size() / 2);
    if (name == std::string(half).append(".").append(half) && !tools_.declares(name) && tools_.declares(half))
      name = half;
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
    const auto [key, attributes] = read_name(name_);
    arguments_.open_element(key);
    if (attributes.find("string=") != attributes.npos)
      arguments_.declare_string(attributes.find("true") != attributes.npos);
    place_ = Place::kValue;
    starts_value_ = true;
    owes_line_break_ = false;
  }

  void read_value(char byte) {
    if (!tags_.values_on_own_lines) return arguments_.write_text({&byte, 1});
    // One line break on each side of a value is markup.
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

  ElementTags tags_;
  ToolSchemas tools_;
  XmlArguments arguments_;
  Place place_ = Place::kText;
  std::string name_;     // of the function or the parameter
  bool marked_ = false;  // whether the function stands inside a section
  bool starts_value_ = false;
  bool owes_line_break_ = false;
};

}  // namespace

std::unique_ptr<CallParser> qwen3_coder_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<ElementCalls>(writer, tools, kQwen);
}

std::unique_ptr<CallParser> minimax_m2_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<ElementCalls>(writer, tools, kMiniMaxTags);
}

std::unique_ptr<CallParser> muse_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<ElementCalls>(writer, tools, kAtem);
}

std::unique_ptr<CallParser> deepseek_v32_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<ElementCalls>(writer, tools, dsml("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"));
}

std::unique_ptr<CallParser> deepseek_v4_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<ElementCalls>(writer, tools, dsml("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"));
}

std::unique_ptr<CallParser> deepseek_v41_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<ElementCalls>(writer, tools, kSpacedDsml);
}

}  // namespace nybble
