#include "server/protocols/json_text.h"

#include "base/error.h"
#include "base/json_value.h"

namespace nybble::server {

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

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
