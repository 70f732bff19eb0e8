#pragma once

// Makes the TokenConstraint of each choice from what a request asks of its answer, its calls, its reasoning and its
// tokens. make_job() has one for each request.

#include "serving/generation_request.h"
#include "text/grammar/token_filter.h"

namespace nybble {

class ReplyConstraints {
 public:
  // Compiles the grammar, which can take long. Throws if it cannot be enforced.
  ReplyConstraints(const ServedModel& model, const GenerationRequest& request, const ReplyOptions& reply,
                   const ToolChoice& tool_choice);

  // That the choices share, roughly.
  size_t bytes() const;
  // Null if the reply is free.
  std::unique_ptr<TokenConstraint> start(const PromptInput& prompt) const;

 private:
  const ServedModel& model_;
  ReplySyntax syntax_;
  std::optional<int> thinking_budget_;
  bool lifts_at_end_ = false;
  std::shared_ptr<const ReplyGrammar> grammar_;
  std::shared_ptr<const TokenFilter> filter_;
};

}  // namespace nybble
