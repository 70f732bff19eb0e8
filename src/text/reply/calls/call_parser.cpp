#include "text/reply/calls/call_parser.h"

#include <utility>

namespace nybble {

void CallParser::read(std::string_view bytes) {
  for (const Lexeme& lexeme : scanner_.scan(bytes)) lexeme.is_tag ? read_tag(lexeme.bytes) : read_as_text(lexeme.bytes);
}

void CallParser::end_message(bool complete) {
  const std::string start_of_tag = scanner_.flush();
  if (!in_call()) read_as_text(start_of_tag);
  reset(complete);
  release_held();
}

void CallParser::read_as_text(std::string_view bytes) {
  for (const char byte : bytes) read_byte(byte);
}

void CallParser::release_held() { writer_.write_answer(std::exchange(held_, {})); }

}  // namespace nybble
