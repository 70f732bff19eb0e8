#pragma once

// Streaming readers for a tool call, or its arguments, written as JSON. The parsers of the syntaxes that hold JSON
// share them.

#include <optional>
#include <string>

#include "text/reply/calls/json_text.h"
#include "text/reply/calls/tool_schemas.h"
#include "text/reply/reply_writer.h"

namespace nybble {

// Passes on a call's arguments, without the white space before their object or whatever follows it.
class ArgumentsReader {
 public:
  explicit ArgumentsReader(ReplyWriter& writer) : writer_(writer) {}

  void read(char byte);
  bool in_string() const { return scanner_.in_string(); }

 private:
  ReplyWriter& writer_;
  JsonValueScanner scanner_;
  char first_ = ' ';  // white space until the arguments begin
};

// Reads {"name": NAME, "arguments": {...}} from after its opening brace. The keys may come in any order, and
// "parameters" may stand for "arguments". The call is announced as soon as there is a name and the arguments begin.
class JsonCallReader {
 public:
  // `unmarked` is for JSON that no tag marks as a call. That must have both keys, none but "type" besides, and the name
  // of one of these tools.
  explicit JsonCallReader(ReplyWriter& writer, const ToolSchemas* unmarked = nullptr)
      : writer_(writer), unmarked_(unmarked) {}

  // False if the object ended before this byte, or cannot go on with it.
  bool read(char byte);

  bool announced() const { return announced_; }
  bool in_string() const { return scanner_.in_string(); }

 private:
  enum class Place { kBeforeKey, kKey, kBeforeValue, kValue, kStreamedArguments, kEnd };

  bool begin_text(Place place, char byte);
  void end_key();
  void end_value();
  void end_object();
  void announce();
  bool at_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  ReplyWriter& writer_;
  const ToolSchemas* unmarked_;
  Place place_ = Place::kBeforeKey;
  JsonValueScanner scanner_;
  std::string text_;  // of the key or value that is being read
  std::string key_;
  std::string name_;
  std::optional<std::string> arguments_;  // which could not be streamed
  bool announced_ = false;
};

// What models leave around the objects of their calls.
bool is_call_separator(char byte);

}  // namespace nybble
