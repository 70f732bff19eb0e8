#pragma once

// The constraint for tools with "strict": true when the model may choose to call: only a call's arguments are held to a
// schema. ConstraintCompiler picks it or bound_answer.h.

#include "text/grammar/constraints.h"
#include "text/grammar/token_index.h"

namespace nybble {

// Whether some tool is strict or not all may be called, and calls are looked for in the reply.
bool wants_strict_calls(const ConstraintSpec& spec);

// Replies that are free until the model starts a call in its own syntax.
std::shared_ptr<const ReplyGrammar> compile_strict_calls(const ConstraintSpec& spec,
                                                         std::shared_ptr<const TokenIndex> index,
                                                         std::vector<int32_t> end_tokens);

}  // namespace nybble
