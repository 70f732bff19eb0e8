#include "base/terminal.h"

#include <fmt/core.h>

namespace nybble {
namespace {

// The bytes of the well-formed UTF-8 character that the text starts with, or 0.
size_t character_bytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t size = lead < 0xE0 ? 2 : (lead < 0xF0 ? 3 : 4);
  if (text.size() < size) return 0;
  char32_t code = lead & (0x7F >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  const bool overlong = (size == 3 && code < 0x800) || (size == 4 && code < 0x10000);
  const bool surrogate = code >= 0xD800 && code < 0xE000;
  return overlong || surrogate || code > 0x10FFFF ? 0 : size;
}

}  // namespace

std::string escape_for_terminal(std::string_view text, std::string_view kept) {
  std::string escaped;
  while (!text.empty()) {
    const size_t size = character_bytes(text);
    const auto lead = static_cast<unsigned char>(text.front());
    const bool is_control = (lead < 0x20 || lead == 0x7F) && kept.find(text.front()) == std::string_view::npos;
    if (size == 0 || is_control) {
      escaped += lead == '\n' ? "\\n" : fmt::format("\\x{:02x}", lead);
    } else if (lead == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0) {
      escaped += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[1]));
    } else {
      escaped += text.substr(0, size);
    }
    text.remove_prefix(size == 0 ? 1 : size);
  }
  return escaped;
}

}  // namespace nybble
