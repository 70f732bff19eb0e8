#include "text/reply/calls/json_call.h"

#include "text/reply/calls/function_name.h"
#include "text/reply/spaces.h"

namespace nybble {

void ArgumentsReader::read(char byte) {
  if (is_space(first_)) first_ = byte;
  if (is_space(first_)) return;
  // What is no object goes on whole, so that the client can tell the model of its mistake.
  if (first_ != '{' || scanner_.read(byte)) writer_.write_arguments({&byte, 1});
}

bool JsonCallReader::read(char byte) {
  switch (place_) {
    case Place::kBeforeKey:
      if (byte == '"') return begin_text(Place::kKey, byte);
      if (byte == '}') end_object();
      return byte == '}' || byte == ',' || is_space(byte);
    case Place::kBeforeValue:
      if (byte == ':' || is_space(byte)) return true;
      if (byte != '{' || !at_arguments() || name_.empty() || announced_) return begin_text(Place::kValue, byte);
      announce();
      return begin_text(Place::kStreamedArguments, byte);
    case Place::kStreamedArguments:
      if (!scanner_.read(byte)) return false;
      writer_.write_arguments({&byte, 1});
      if (scanner_.finished()) place_ = Place::kBeforeKey;
      return true;
    case Place::kKey:
    case Place::kValue: {
      const bool taken = scanner_.read(byte);
      if (taken) text_ += byte;
      if (scanner_.finished()) place_ == Place::kKey ? end_key() : end_value();
      return taken || read(byte);
    }
    case Place::kEnd:
      break;
  }
  return false;
}

bool JsonCallReader::begin_text(Place place, char byte) {
  place_ = place;
  scanner_ = {};
  text_.clear();
  return read(byte);
}

void JsonCallReader::end_key() {
  key_ = json_unquote(text_).value_or("");
  const bool foreign = key_ != "name" && key_ != "type" && !at_arguments();
  place_ = foreign && unmarked_ != nullptr && !announced_ ? Place::kEnd : Place::kBeforeValue;
}

void JsonCallReader::end_value() {
  place_ = Place::kBeforeKey;
  if (announced_) return;
  if (key_ == "name") {
    name_ = json_unquote(text_).value_or("");
    const bool plausible = unmarked_ == nullptr ? !name_.empty() : is_function_name(name_) && unmarked_->allows(name_);
    if (!plausible) place_ = Place::kEnd;
  } else if (at_arguments()) {
    // Models that learned from API transcripts put the object into a string.
    arguments_ = trim_spaces(text_) == "null" ? "" : json_unquote(text_).value_or(text_);
    if (unmarked_ != nullptr && !arguments_->starts_with('{')) place_ = Place::kEnd;
  }
  if (place_ != Place::kEnd && !name_.empty() && arguments_) announce();
}

void JsonCallReader::end_object() {
  place_ = Place::kEnd;
  if (!announced_ && !name_.empty() && unmarked_ == nullptr) announce();
  if (announced_) writer_.end_call();
}

void JsonCallReader::announce() {
  announced_ = true;
  writer_.start_call(name_);
  writer_.write_arguments(arguments_.value_or(""));
}

bool is_call_separator(char byte) { return is_space(byte) || byte == ',' || byte == ';' || byte == ']' || byte == '}'; }

}  // namespace nybble
