#pragma once

// The constraint for a reply whose answer must have some form or be tool calls, after any free reasoning.
// ConstraintCompiler picks it, calls_or_answer.h or strict_calls.h.

#include "text/grammar/constraints.h"
#include "text/grammar/token_index.h"

namespace nybble {

// Replies whose whole answer is one value of a grammar: any kind of spec but kFree.
std::shared_ptr<const ReplyGrammar> compile_bound_answer(const ConstraintSpec& spec,
                                                         const std::shared_ptr<const TokenIndex>& index,
                                                         const std::vector<int32_t>& end_tokens);

// Replies that are nothing but calls in `syntax.tools`. Tools that are not strict take any arguments.
std::shared_ptr<const ReplyGrammar> compile_chosen_calls(const ConstraintSpec& spec,
                                                         const std::shared_ptr<const TokenIndex>& index,
                                                         const std::vector<int32_t>& end_tokens);

}  // namespace nybble
