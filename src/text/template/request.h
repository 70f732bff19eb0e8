#pragma once

// Converts a request's JSON into template values, and marks its strings as the user's. ChatTemplate::render() calls it.

#include <array>

#include "base/json.h"
#include "text/template/chat_template.h"
#include "text/template/value.h"

namespace nybble::jinja {

// Templates build special tokens from these, as in '<|' + role + '|>'. Any other role is the user's text.
inline constexpr std::array<std::string_view, 7> kRoles = {"system", "developer", "user",   "assistant",
                                                           "tool",   "function",  "ipython"};

// The variables that transformers would hand a template for this request, on top of `special_tokens`.
Dict request_variables(const Json& request, const Dict& special_tokens, const TrackedValues& tracked);

}  // namespace nybble::jinja
