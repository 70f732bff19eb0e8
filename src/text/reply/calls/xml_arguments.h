#pragma once

// Converts XML-like arguments to JSON as they stream, for the parsers of syntaxes such as Qwen3-Coder's and MiniMax's.

#include <string>
#include <string_view>
#include <vector>

#include "text/reply/calls/json_text.h"
#include "text/reply/calls/tool_schemas.h"
#include "text/reply/reply_writer.h"

namespace nybble {

// Writes the JSON arguments of a call that is spelled as nested elements of bare text. A value that must be a string
// streams; any other waits for its end, which settles its type.
class XmlArguments {
 public:
  explicit XmlArguments(ReplyWriter& writer) : writer_(writer) {}

  void start_call(std::string_view function, ValueSchema parameters);
  // Elements named "item" make their parent an array, unless its schema forbids that.
  void open_element(std::string_view name);
  // Whether the element that has just been opened is a string or else JSON, whatever its schema says.
  void declare_string(bool is_string) { open_.back().schema = ValueSchema::of_string(is_string); }
  void write_text(std::string_view bytes);
  void close_element();
  // Closes whatever is open.
  void end_call();
  // Leaves the JSON unfinished, so that nobody takes half a call for a whole one.
  void abandon_call() { open_.clear(); }

  // Whether the value must be JSON and is inside a string of that, where a closing tag is text.
  bool in_json_string() const { return in_element() && open_.back().json.in_string(); }
  bool in_call() const { return !open_.empty(); }
  bool in_element() const { return open_.size() > 1; }
  bool in_element(std::string_view name) const { return in_element() && open_.back().name == name; }

 private:
  enum class Shape { kUndecided, kString, kArray, kObject };

  struct Element {
    std::string name;
    ValueSchema schema;
    Shape shape = Shape::kUndecided;
    std::string text;  // while the shape is undecided
    size_t items = 0;
    JsonValueScanner json;
  };

  void close_innermost();

  ReplyWriter& writer_;
  std::vector<Element> open_;  // the first stands for the call
};

}  // namespace nybble
