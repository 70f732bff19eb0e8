#include "text/grammar/bound_answer.h"

#include <algorithm>

#include "text/grammar/call_speller.h"
#include "text/grammar/reasoning_routes.h"
#include "text/grammar/schema_compiler.h"
#include "text/grammar/tool_schemas.h"
#include "text/grammar/value_matcher.h"
#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

// Line feeds, and no other space, since only those are left out of the answer.
constexpr int32_t kFeedsAfterTag = 2;

ValueId compile_choice(const std::vector<std::string>& choices, GrammarBuilder& builder) {
  if (choices.empty()) fail("there must be at least one choice");
  for (const std::string& choice : choices) {
    if (choice.empty()) fail("a choice must not be empty");
    require_utf8(choice, "a choice");
  }
  return builder.grammar().add_value({builder.words(choices)});
}

ValueId compile_answer(const ConstraintSpec& spec, const CallStyle* style, GrammarBuilder& builder) {
  using enum ConstraintSpec::Kind;
  if (spec.kind == kChoice) return compile_choice(spec.choices, builder);
  if (spec.kind == kJsonSchema) {
    if (!spec.schema) fail("the schema is missing");
    return compile_schema(*spec.schema, "schema", builder);
  }
  if (spec.kind == kCalls) {
    if (!spec.tools) fail("a call is required, but there are no tools");
    const std::vector<ToolSchema> tools = read_tool_schemas(*spec.tools);
    if (style != nullptr) return spell_forced_calls(*style, tools, spec.several_calls, builder);
    const ValueId call = compile_call(tools, false, builder);
    return spec.several_calls ? builder.value_of(ArrayNode{.other_items = call, .min_items = 1}) : call;
  }
  return compile_any_object(builder);
}

struct AnswerGrammar final : ReplyGrammar, std::enable_shared_from_this<AnswerGrammar> {
  std::unique_ptr<TokenConstraint> start(std::span<const int32_t> prompt) const override;

  std::shared_ptr<const TokenIndex> index;
  std::vector<int32_t> end_tokens;
  std::vector<int32_t> markup;
  ReasoningSyntax reasoning = ReasoningSyntax::kNone;
  Grammar grammar;
  NodeId root = 0;
  NodeId root_after_tag = 0;
};

class AnswerConstraint final : public TokenConstraint {
 public:
  AnswerConstraint(std::shared_ptr<const AnswerGrammar> answer, std::span<const int32_t> prompt)
      : answer_(std::move(answer)),
        stage_(first_stage(answer_->reasoning, *answer_->index, prompt)),
        matcher_(answer_->grammar, *answer_->index, answer_->end_tokens, answer_->markup) {
    restart_answer();
  }

  bool fill_mask(std::span<uint32_t> mask) override {
    if (stage_.kind == kMarkup) {
      std::ranges::fill(mask, 0);
    } else if (stage_.kind == kReasoning) {
      answer_->index->fill_with_text_tokens(mask);
      for (const int32_t token : answer_->end_tokens) forbid_token(mask, token);
    } else {
      matcher_.fill_mask(mask, answer_->end_tokens);
    }
    for (const ReplyStage::Route& route : stage_.routes) allow_token(mask, route.tokens.front());
    return true;
  }

  void accept(int32_t token) override {
    if (stage_.follow(token)) {
      restart_answer();
    } else if (stage_.kind != kReasoning) {
      stage_ = {kAnswer};
      matcher_.accept(token);
    }
  }

  void mark() override {
    marked_stage_ = stage_;
    matcher_.mark();
  }

  void rewind() override {
    stage_ = std::move(marked_stage_);
    matcher_.rewind();
  }

 private:
  using enum ReplyStage::Kind;

  void restart_answer() { matcher_.start(stage_.after_tag ? answer_->root_after_tag : answer_->root); }

  std::shared_ptr<const AnswerGrammar> answer_;
  ReplyStage stage_;
  ReplyStage marked_stage_;
  ValueMatcher matcher_;
};

std::unique_ptr<TokenConstraint> AnswerGrammar::start(std::span<const int32_t> prompt) const {
  return std::make_unique<AnswerConstraint>(shared_from_this(), prompt);
}

}  // namespace

std::shared_ptr<const ReplyGrammar> compile_bound_answer(const ConstraintSpec& spec,
                                                         std::shared_ptr<const TokenIndex> index,
                                                         std::vector<int32_t> end_tokens) {
  GrammarBuilder builder;
  const CallStyle* style = spec.kind == ConstraintSpec::Kind::kCalls ? find_call_style(spec.syntax.forced) : nullptr;
  const ValueId value = compile_answer(spec, style, builder);
  auto answer = std::make_shared<AnswerGrammar>();
  if (style != nullptr) answer->markup = special_tokens_of(*style, *index);
  answer->index = std::move(index);
  answer->end_tokens = std::move(end_tokens);
  answer->reasoning = spec.syntax.reasoning;
  answer->root = builder.root(value);
  answer->root_after_tag = builder.root(value, kFeedsAfterTag);
  answer->bytes = builder.budget().bytes();
  answer->grammar = std::move(builder.grammar());
  return answer;
}

}  // namespace nybble
