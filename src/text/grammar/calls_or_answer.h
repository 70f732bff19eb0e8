#pragma once

// The constraint for a request that has both tools and a form for the answer. The model may call or answer, and only an
// answer must have that form. ConstraintCompiler picks it.

#include "text/grammar/constraints.h"
#include "text/grammar/token_index.h"

namespace nybble {

// After any reasoning, replies are nothing but calls in the model's own syntax, or nothing but the answer.
std::shared_ptr<const ReplyGrammar> compile_calls_or_answer(const ConstraintSpec& spec,
                                                            const std::shared_ptr<const TokenIndex>& index,
                                                            const std::vector<int32_t>& end_tokens);

}  // namespace nybble
