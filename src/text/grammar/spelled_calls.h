#pragma once

// Strict tools in the syntaxes that have a CallStyle. Their marks need not be tokens, so a call is found by its text.

#include "text/grammar/call_styles.h"
#include "text/grammar/constraints.h"

namespace nybble {

// Replies that are free until the model writes the style's trigger, and again after each call.
std::shared_ptr<const ReplyGrammar> compile_spelled_calls(const ConstraintSpec& spec, const CallStyle& style,
                                                          std::shared_ptr<const TokenIndex> index,
                                                          std::vector<int32_t> end_tokens);

}  // namespace nybble
