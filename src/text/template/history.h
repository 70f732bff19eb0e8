#pragma once

// Puts the calls and results of a conversation into the form that templates assume, whatever a model or a client once
// wrote. make_chat_prompt does so before it renders. Each function takes messages that have a role and a content.

#include <cstddef>
#include <string>
#include <string_view>

#include "base/function_ref.h"
#include "base/json.h"

namespace nybble {

size_t count_calls(const Json& message);
// Empty unless `object` has a string under that key.
std::string_view text_in(const Json& object, const char* key);

// Visits the `function` object of each call.
void for_each_call(Json& messages, FunctionRef<void(Json& function)> visit);

// Arguments become objects, as vLLM makes them. Those that were cut off, or are any other value, become empty.
void parse_call_arguments(Json& messages);

// Most templates match results to calls by their order alone. So each turn of calls is followed by its results, in the
// order of the calls and with their ids. A result whose id names no call answers the next call that has none. A call
// that is left without one gets an empty result, if a later result would otherwise seem to be its own.
void pair_results_with_calls(Json& messages);

// Gives each call and its result a new id, from the function's name and the call's number in all and in its turn. Takes
// messages that are paired.
void rename_calls(Json& messages, FunctionRef<std::string(std::string_view name, size_t in_all, size_t in_turn)> id_of);

}  // namespace nybble
