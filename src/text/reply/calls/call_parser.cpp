#include "text/reply/calls/call_parser.h"

#include <utility>

#include "text/reply/spaces.h"

namespace nybble {

void CallParser::read(std::string_view bytes) {
  for (const Lexeme& lexeme : scanner_.scan(bytes)) {
    if (tags_count_ == TagsCount::kIfFirst && !is_blank(lexeme.bytes))
      tags_count_ = lexeme.is_tag ? TagsCount::kAlways : TagsCount::kNever;
    lexeme.is_tag&& tags_count_ == TagsCount::kAlways ? read_tag(lexeme.bytes) : read_as_text(lexeme.bytes);
  }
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
