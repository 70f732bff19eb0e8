#pragma once

#include "text/grammar/constraints.h"
#include "text/grammar/token_index.h"

namespace nybble {

// Whether some tool is strict, and calls are looked for in the reply.
bool wants_strict_calls(const ConstraintSpec& spec);

// Replies that are free until the model starts a call in its own syntax.
std::shared_ptr<const ReplyGrammar> compile_strict_calls(const ConstraintSpec& spec,
                                                         std::shared_ptr<const TokenIndex> index,
                                                         std::vector<int32_t> end_tokens);

}  // namespace nybble
