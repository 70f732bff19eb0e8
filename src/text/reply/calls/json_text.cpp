#include "text/reply/calls/json_text.h"

#include <fmt/core.h>

#include <utility>

#include "base/json_value.h"

namespace nybble {

bool JsonValueScanner::read(char byte) {
  if (finished_) return false;
  if (in_string_) {
    if (std::exchange(escaped_, false)) return true;
    escaped_ = byte == '\\';
    in_string_ = byte != '"';
    finished_ = !in_string_ && depth_ == 0;
    return true;
  }
  const bool closes = byte == '}' || byte == ']';
  if (byte == '<' || (depth_ == 0 && (closes || byte == ','))) {
    finished_ = true;
    return false;
  }
  in_string_ = byte == '"';
  if (byte == '{' || byte == '[') ++depth_;
  if (closes) finished_ = --depth_ == 0;
  return true;
}

std::string json_escape(std::string_view bytes) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t";
  constexpr std::string_view kLetters = "\"\\nrt";
  std::string text;
  for (const char byte : bytes) {
    if (const size_t escape = kEscaped.find(byte); escape != std::string_view::npos) {
      text += {'\\', kLetters[escape]};
    } else if (static_cast<unsigned char>(byte) < ' ') {
      text += fmt::format("\\u{:04x}", int{byte});
    } else {
      text += byte;
    }
  }
  return text;
}

std::string json_quote(std::string_view bytes) { return '"' + json_escape(bytes) + '"'; }

std::optional<std::string> json_unquote(std::string_view text) {
  if (!text.starts_with('"') || !is_json(text)) return std::nullopt;
  return parse_json(text, "a string").get<std::string>();
}

bool is_json(std::string_view text) {
  // The library skips a byte order mark, and takes a zero byte for the end.
  return !text.starts_with('\xEF') && text.find('\0') == std::string_view::npos && Json::accept(text);
}

}  // namespace nybble
