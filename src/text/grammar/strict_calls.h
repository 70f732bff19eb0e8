#pragma once

#include "text/grammar/constraints.h"
#include "text/grammar/token_index.h"

namespace nybble {

// Whether some tool is strict, and the model writes its calls in a syntax that can be followed.
bool wants_strict_calls(const ConstraintSpec& spec);

// Replies that are free until the model starts a call in its own syntax. Null if the vocabulary lacks the marks.
std::shared_ptr<const ReplyGrammar> compile_strict_calls(const ConstraintSpec& spec,
                                                         std::shared_ptr<const TokenIndex> index,
                                                         std::vector<int32_t> end_tokens);

}  // namespace nybble
