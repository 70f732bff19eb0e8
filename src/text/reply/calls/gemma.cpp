// Gemma 4's calls. Their arguments are JSON with bare keys, and with strings that stand unescaped between two <|"|>.
// They are rewritten as JSON while they come.

#include <utility>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/json_text.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

constexpr std::string_view kGemmaCallEnd = "<tool_call|>";
constexpr std::string_view kGemmaQuote = "<|\"|>";

// From after the bracket that opens the arguments to the one that closes them. Whatever comes, the JSON is valid once
// it is closed.
class GemmaArguments {
 public:
  explicit GemmaArguments(ReplyWriter& writer) : writer_(writer) {}

  void start(ValueSchema parameters, char closer) {
    value_schema_ = std::move(parameters);
    open(closer);
  }

  void read_quote() {
    if (place_ == Place::kKey || place_ == Place::kQuotedKey) {
      place_ = place_ == Place::kKey ? Place::kQuotedKey : Place::kKey;
    } else if (place_ == Place::kValue) {
      start_value();
      writer_.write_arguments("\"");
      place_ = Place::kString;
    } else if (place_ == Place::kString) {
      end_value();
    }
  }

  void read(char byte) {
    if (place_ == Place::kString) return writer_.write_arguments(json_escape({&byte, 1}));
    if (place_ == Place::kQuotedKey) return text_.push_back(byte);
    const bool closes = byte == '}' || byte == ']' || byte == open_.back().closer;
    if (!in_json_string_ && (closes || byte == ',')) {
      end_value();
      if (closes) close_innermost();
    } else if (place_ == Place::kKey && byte == ':' && !in_json_string_) {
      key_ = take_text();
      place_ = Place::kValue;
    } else if (place_ == Place::kValue && (byte == '{' || byte == '[')) {
      start_value();
      open(byte == '{' ? '}' : ']');
    } else if (place_ != Place::kValue || !is_space(byte)) {
      if (place_ == Place::kValue) {
        start_value();
        place_ = Place::kBare;
      }
      add_text(byte);
    }
  }

  void close() {
    if (is_open()) end_value();
    while (is_open()) close_innermost();
  }
  // Leaves the JSON unfinished, so that nobody takes half a call for a whole one.
  void abandon() {
    open_.clear();
    take_text();
  }

  bool is_open() const { return !open_.empty(); }
  bool in_string() const { return is_open() && place_ == Place::kString; }

 private:
  enum class Place { kKey, kQuotedKey, kValue, kBare, kString };

  struct Container {
    char closer;
    ValueSchema schema;
    size_t values = 0;

    bool is_array() const { return closer == ']'; }
  };

  void open(char closer) {
    open_.push_back({closer, std::move(value_schema_)});
    writer_.write_arguments(open_.back().is_array() ? "[" : "{");
    expect_next();
  }

  void close_innermost() {
    writer_.write_arguments(open_.back().is_array() ? "]" : "}");
    open_.pop_back();
    if (is_open()) expect_next();
  }

  void expect_next() { place_ = open_.back().is_array() ? Place::kValue : Place::kKey; }

  void start_value() {
    Container& parent = open_.back();
    if (parent.values++ > 0) writer_.write_arguments(", ");
    if (!parent.is_array()) writer_.write_arguments(json_quote(key_) + ": ");
    value_schema_ = parent.is_array() ? parent.schema.item(parent.values - 1) : parent.schema.property(key_);
  }

  // A key without a value is dropped.
  void end_value() {
    const bool is_quoted = json_unquote(trim_spaces(text_)).has_value();
    const std::string text = take_text();
    if (place_ == Place::kString) writer_.write_arguments("\"");
    if (place_ == Place::kBare) writer_.write_arguments(is_quoted ? json_quote(text) : value_schema_.to_json(text));
    expect_next();
  }

  // Models sometimes fall back to JSON's own strings.
  void add_text(char byte) {
    if (text_.empty() && is_space(byte)) return;
    if (byte == '"' && !is_escaped_) in_json_string_ = text_.empty();
    is_escaped_ = in_json_string_ && byte == '\\' && !is_escaped_;
    text_ += byte;
  }

  std::string take_text() {
    in_json_string_ = is_escaped_ = false;
    const std::string text(trim_spaces(text_));
    text_.clear();
    return json_unquote(text).value_or(text);
  }

  ReplyWriter& writer_;
  std::vector<Container> open_;
  Place place_ = Place::kKey;
  std::string text_;  // of a key or of a bare value
  std::string key_;
  ValueSchema value_schema_;
  bool in_json_string_ = false;
  bool is_escaped_ = false;
};

class GemmaCalls final : public CallParser {
 public:
  GemmaCalls(ReplyWriter& writer, ToolSchemas tools)
      : CallParser(writer, {kGemmaCallBegin, kGemmaCallEnd, kGemmaQuote}),
        tools_(std::move(tools)),
        arguments_(writer) {}

 private:
  enum class Place { kText, kHeader, kCall };

  void read_tag(std::string_view tag) override {
    if (arguments_.is_open() && tag == kGemmaQuote) return arguments_.read_quote();
    if (arguments_.in_string()) return read_as_text(tag);
    if (place_ == Place::kHeader && tag == kGemmaCallEnd) announce('}');
    arguments_.close();
    const bool ends_call = place_ == Place::kCall && tag == kGemmaCallEnd;
    release_held();
    header_.clear();
    place_ = tag == kGemmaCallBegin ? Place::kHeader : Place::kText;
    if (place_ == Place::kHeader) {
      hold(tag);
    } else if (!ends_call) {
      writer().write_answer(tag);
    }
  }

  void read_byte(char byte) override {
    if (arguments_.is_open()) return arguments_.read(byte);
    if (place_ == Place::kCall && (is_space(byte) || byte == '}')) return;
    hold(byte);
    const bool opens = byte == '{' || byte == '(';
    if (place_ == Place::kHeader && !opens && header_.size() < kMaxNameBytes) {
      header_ += byte;
    } else if (place_ != Place::kHeader || !opens || !announce(byte == '{' ? '}' : ')')) {
      release_held();
      place_ = Place::kText;
    }
  }

  // Some checkpoints leave out the word before the colon.
  bool announce(char closer) {
    std::string_view name = trim_spaces(header_);
    if (!name.starts_with("call:") && !name.starts_with(':')) return false;
    name = trim_spaces(name.substr(name.find(':') + 1));
    if (!is_function_name(name)) return false;
    drop_held();
    writer().start_call(name);
    arguments_.start(tools_.parameters(name), closer);
    place_ = Place::kCall;
    return true;
  }

  bool in_call() const override { return place_ == Place::kCall; }

  void reset(bool complete) override {
    complete ? arguments_.close() : arguments_.abandon();
    place_ = Place::kText;
  }

  ToolSchemas tools_;
  GemmaArguments arguments_;
  Place place_ = Place::kText;
  std::string header_;
};

}  // namespace

std::unique_ptr<CallParser> gemma_calls(ReplyWriter& writer, const ToolSchemas& tools) {
  return std::make_unique<GemmaCalls>(writer, tools);
}

}  // namespace nybble
