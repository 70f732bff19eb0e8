#include "server/protocols/json_text.h"

#include <charconv>

#include "base/error.h"
#include "base/json_value.h"

namespace nybble::server {

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

void mend_lone_surrogates(std::string& json) {
  constexpr size_t kEscapeBytes = 6;
  const auto is_half = [&](size_t at, uint32_t first) {
    if (at + kEscapeBytes > json.size() || json.compare(at, 2, "\\u") != 0) return false;
    uint32_t code = 0;
    std::from_chars(&json[at + 2], &json[at + kEscapeBytes], code, 16);
    return code >= first && code < first + 0x400;
  };
  for (size_t at = json.find('\\'); at != std::string::npos; at = json.find('\\', at + 2)) {
    if (is_half(at, 0xD800) && is_half(at + kEscapeBytes, 0xDC00)) {
      at += kEscapeBytes;
    } else if (is_half(at, 0xD800) || is_half(at, 0xDC00)) {
      json.replace(at + 2, 4, "fffd");
    }
  }
}

Json parse_arguments(const std::string& text) {
  try {
    return parse_json(text, "the arguments");
  } catch (const Error&) {
    return nullptr;
  }
}

SharedText object_text(const Json& fields, const JsonMembers& members) {
  std::string opening = fields.empty() ? "{}" : to_text(fields);
  opening.pop_back();
  SharedText text(std::move(opening));
  for (const auto& [name, value] : members) text.add(text.size() > 1 ? ",\"" : "\"").add(name).add("\":").join(value);
  text.add("}");
  return text;
}

}  // namespace nybble::server
