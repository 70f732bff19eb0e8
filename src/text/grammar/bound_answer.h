#pragma once

// The constraint for a reply whose answer must be JSON, a choice or forced tool calls, after any free reasoning.
// ConstraintCompiler picks it or strict_calls.h.

#include "text/grammar/constraints.h"
#include "text/grammar/token_index.h"

namespace nybble {

// Replies whose whole answer is one value of a grammar: any kind of spec but kFree.
std::shared_ptr<const ReplyGrammar> compile_bound_answer(const ConstraintSpec& spec,
                                                         std::shared_ptr<const TokenIndex> index,
                                                         std::vector<int32_t> end_tokens);

}  // namespace nybble
