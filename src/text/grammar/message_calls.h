#pragma once

// The constraint for a call that is a message of its own, after any reasoning, as gpt-oss and Muse-Glimmer write it.
// calls_or_answer.cpp offers it beside an answer.

#include "text/grammar/constraints.h"
#include "text/grammar/token_index.h"

namespace nybble {

// Null unless the spec's calls are of that kind, and the vocabulary has their marks. Its start() gives null where the
// prompt has already begun a message of another kind. Tools that are not strict take any arguments.
std::shared_ptr<const ReplyGrammar> compile_message_calls(const ConstraintSpec& spec,
                                                          const std::shared_ptr<const TokenIndex>& index,
                                                          const std::vector<int32_t>& end_tokens);

}  // namespace nybble
