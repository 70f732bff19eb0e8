#pragma once

// Closes a reply's reasoning after so many tokens, for vLLM's thinking_token_budget. ConstraintCompiler makes these.

#include <memory>

#include "text/grammar/reasoning_routes.h"
#include "text/token_constraint.h"

namespace nybble {

// Fails if the vocabulary has no tokens that close reasoning. `answer` constrains the rest, and may be null.
std::unique_ptr<TokenConstraint> limit_thinking(std::shared_ptr<const TokenIndex> index, ReplySyntax syntax,
                                                std::span<const int32_t> prompt, int budget,
                                                std::unique_ptr<TokenConstraint> answer);

}  // namespace nybble
