#include "serving/reply_constraints.h"

namespace nybble {
namespace {

ConstraintSpec::Kind constraint_kind(AnswerFormat::Kind kind) {
  switch (kind) {
    case AnswerFormat::Kind::kJsonObject:
      return ConstraintSpec::Kind::kJsonObject;
    case AnswerFormat::Kind::kJsonSchema:
      return ConstraintSpec::Kind::kJsonSchema;
    case AnswerFormat::Kind::kChoice:
      return ConstraintSpec::Kind::kChoice;
    case AnswerFormat::Kind::kRegex:
      return ConstraintSpec::Kind::kRegex;
    case AnswerFormat::Kind::kGrammar:
      return ConstraintSpec::Kind::kGrammar;
    case AnswerFormat::Kind::kStructuralTag:
      return ConstraintSpec::Kind::kStructuralTag;
    case AnswerFormat::Kind::kFree:
      break;
  }
  return ConstraintSpec::Kind::kFree;
}

ConstraintSpec constraint_spec(const ServedModel& model, const AnswerFormat& answer, const ReplyOptions& reply,
                               const ToolChoice& choice) {
  ConstraintSpec spec{.kind = reply.forced_calls ? ConstraintSpec::Kind::kCalls : constraint_kind(answer.kind),
                      .schema = answer.schema,
                      .text = answer.text,
                      .choices = answer.choices,
                      .tools = reply.tools,
                      .several_calls = choice.allows_several && choice.mode != ToolChoice::Mode::kNamed,
                      .only_these_tools = !choice.allowed.empty(),
                      .syntax = reply.syntax,
                      .end_tokens = model.end_tokens};
  // gpt-oss's call to a tool that is not allowed would pass for reasoning, and leave the reply empty.
  const bool withholds_tools = spec.only_these_tools || choice.mode == ToolChoice::Mode::kNone;
  if (spec.kind == ConstraintSpec::Kind::kFree && model.syntax.tools == ToolSyntax::kHarmony && withholds_tools)
    spec.kind = ConstraintSpec::Kind::kAnyText;
  return spec;
}

}  // namespace

ReplyConstraints::ReplyConstraints(const ServedModel& model, const GenerationRequest& request,
                                   const ReplyOptions& reply, const ToolChoice& tool_choice)
    : model_(model),
      syntax_{model.syntax.reasoning, reply.forced_calls ? reply.syntax.forced : reply.syntax.tools},
      thinking_budget_(request.stopping.max_reasoning_tokens) {
  if (thinking_budget_) model.require_tokenizer();
  const Sampling& sampling = request.sampling;
  if (!sampling.allowed_tokens.empty() || !sampling.bad_words.empty()) {
    filter_ = std::make_shared<TokenFilter>(model.limits.vocabulary, sampling.allowed_tokens, sampling.bad_words,
                                            sampling.bad_words.empty() ? nullptr : &model.require_tokenizer());
  }
  const ConstraintSpec spec = constraint_spec(model, request.answer, reply, tool_choice);
  const bool binds_answer = spec.kind != ConstraintSpec::Kind::kFree;
  lifts_at_end_ = binds_answer && request.stopping.ignores_end_tokens;
  if (!binds_answer && !spec.tools) return;
  model.require_tokenizer();
  if (model.end_tokens.empty()) fail("structured output needs an end token, and the model names none");
  grammar_ = model.constraints.value().compile(spec);
}

size_t ReplyConstraints::bytes() const {
  return (grammar_ ? grammar_->bytes : 0) + (filter_ ? std::span(filter_->mask).size_bytes() : 0);
}

std::unique_ptr<TokenConstraint> ReplyConstraints::start(const PromptInput& prompt) const {
  std::unique_ptr<TokenConstraint> constraint = grammar_ ? grammar_->start(prompt.reply_opening) : nullptr;
  if (lifts_at_end_) constraint = lift_at_end(std::move(constraint), model_.end_tokens);
  if (thinking_budget_) {
    // A completion's markup is the client's own.
    constraint = model_.constraints.value().limit_thinking(
        syntax_, prompt.is_chat ? prompt.reply_opening : prompt.tokens, *thinking_budget_, std::move(constraint));
  }
  return filter_ ? filter_tokens(filter_, std::move(constraint)) : std::move(constraint);
}

}  // namespace nybble
