#include "text/grammar/bound_answer.h"

#include <algorithm>

#include "base/json_value.h"
#include "text/grammar/call_speller.h"
#include "text/grammar/grammar_parser.h"
#include "text/grammar/reasoning_routes.h"
#include "text/grammar/rule_machine.h"
#include "text/grammar/schema_compiler.h"
#include "text/grammar/structural_tags.h"
#include "text/grammar/tool_schemas.h"
#include "text/grammar/value_matcher.h"
#include "text/reply/calls/syntaxes.h"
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
    if (style != nullptr) return spell_calls(*style, tools, {.several = spec.several_calls}, builder);
    const ValueId call = compile_call(tools, false, builder);
    return spec.several_calls ? builder.value_of(ArrayNode{.other_items = call, .min_items = 1}) : call;
  }
  return compile_any_object(builder);
}

RuleId compile_rules(const ConstraintSpec& spec, RuleBuilder& builder, std::vector<std::string>& literals) {
  using enum ConstraintSpec::Kind;
  require_utf8(spec.text, "the regex or grammar");
  if (spec.kind == kGrammar) return parse_grammar(spec.text, builder);
  if (spec.kind == kStructuralTag)
    return read_structural_tag(Setting(*spec.schema, "structural_tag"), builder, literals);
  return builder.add_rule(builder.pattern(spec.kind == kRegex ? spec.text : "(?s).*", "the regex"));
}

template <typename Machine>
struct AnswerGrammar final : ReplyGrammar, std::enable_shared_from_this<AnswerGrammar<Machine>> {
  // `calls` is the syntax in which the reply is searched for them.
  AnswerGrammar(ReasoningSyntax own_reasoning, ToolSyntax calls, std::shared_ptr<const TokenIndex> own_index,
                std::vector<int32_t> own_end_tokens)
      : index(std::move(own_index)),
        end_tokens(std::move(own_end_tokens)),
        reasoning(own_reasoning),
        call_opener(index->find(tag_that_ends_reasoning(calls))) {}

  std::unique_ptr<TokenConstraint> start(std::span<const int32_t> prompt) const override;

  std::shared_ptr<const TokenIndex> index;
  std::vector<int32_t> end_tokens;
  std::vector<int32_t> markup;
  ReasoningSyntax reasoning;
  std::optional<int32_t> call_opener;  // which ends the reasoning, and starts the answer
  typename Machine::Source grammar;
  NodeId root = 0;
  NodeId root_after_tag = 0;
};

template <typename Machine>
class AnswerConstraint final : public TokenConstraint {
 public:
  AnswerConstraint(std::shared_ptr<const AnswerGrammar<Machine>> answer, std::span<const int32_t> prompt)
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
      if (const std::optional<int32_t> opener = answer_->call_opener)
        matcher_.takes(*opener) ? allow_token(mask, *opener) : forbid_token(mask, *opener);
    } else {
      matcher_.fill_mask(mask, answer_->end_tokens);
    }
    for (const ReplyStage::Route& route : stage_.routes) allow_token(mask, route.tokens.front());
    return true;
  }

  void accept(int32_t token) override {
    if (stage_.follow(token)) {
      restart_answer();
    } else if (stage_.kind != kReasoning || token == answer_->call_opener) {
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

  std::shared_ptr<const AnswerGrammar<Machine>> answer_;
  ReplyStage stage_;
  ReplyStage marked_stage_;
  Matcher<Machine> matcher_;
};

template <typename Machine>
std::unique_ptr<TokenConstraint> AnswerGrammar<Machine>::start(std::span<const int32_t> prompt) const {
  return std::make_unique<AnswerConstraint<Machine>>(this->shared_from_this(), prompt);
}

std::shared_ptr<const ReplyGrammar> with_value(std::shared_ptr<AnswerGrammar<ByteMachine>> answer, ValueId value,
                                               const CallStyle* style, GrammarBuilder& builder) {
  if (style != nullptr) answer->markup = special_tokens_of(*style, *answer->index);
  answer->root = builder.root(value);
  answer->root_after_tag = builder.root(value, kFeedsAfterTag);
  answer->bytes = builder.budget().bytes();
  answer->grammar = std::move(builder.grammar());
  return answer;
}

std::shared_ptr<const ReplyGrammar> with_rules(std::shared_ptr<AnswerGrammar<RuleMachine>> answer,
                                               const ConstraintSpec& spec) {
  RuleBuilder builder;
  std::vector<std::string> literals;
  try {
    answer->root = compile_rules(spec, builder, literals);
    answer->root_after_tag = builder.add_rule(
        Expression::repeat(Expression::of_text("\n"), 0, kFeedsAfterTag).then(Expression::of_rule(answer->root)));
  } catch (const CompileBudget::Exhausted&) {
    fail("the regex, grammar or structural tag is too large: it takes over {} steps to compile", CompileBudget::kSteps);
  }
  for (const std::string& literal : literals) answer->index->add_special_tokens_in(literal, answer->markup);
  answer->bytes = builder.json().budget().bytes();
  answer->grammar = std::move(builder).finish(answer->root);
  return answer;
}

}  // namespace

std::shared_ptr<const ReplyGrammar> compile_bound_answer(const ConstraintSpec& spec,
                                                         const std::shared_ptr<const TokenIndex>& index,
                                                         const std::vector<int32_t>& end_tokens) {
  using enum ConstraintSpec::Kind;
  const ReasoningSyntax reasoning = spec.syntax.reasoning;
  const ToolSyntax calls = spec.kind == kCalls ? spec.syntax.forced : spec.syntax.tools;
  if (spec.kind == kRegex || spec.kind == kGrammar || spec.kind == kStructuralTag || spec.kind == kAnyText)
    return with_rules(std::make_shared<AnswerGrammar<RuleMachine>>(reasoning, calls, index, end_tokens), spec);
  GrammarBuilder builder;
  const CallStyle* style = spec.kind == kCalls ? find_call_style(calls) : nullptr;
  const ValueId value = compile_answer(spec, style, builder);
  return with_value(std::make_shared<AnswerGrammar<ByteMachine>>(reasoning, calls, index, end_tokens), value, style,
                    builder);
}

std::shared_ptr<const ReplyGrammar> compile_chosen_calls(const ConstraintSpec& spec,
                                                         const std::shared_ptr<const TokenIndex>& index,
                                                         const std::vector<int32_t>& end_tokens) {
  const CallStyle* style = find_call_style(spec.syntax.tools);
  if (style == nullptr)
    fail("calls beside a form for the answer need the tokens of the tool-call parser, and the model lacks them");
  GrammarBuilder builder;
  const ValueId value = spell_calls(*style, read_tool_schemas(*spec.tools), {spec.several_calls, true}, builder);
  return with_value(
      std::make_shared<AnswerGrammar<ByteMachine>>(spec.syntax.reasoning, spec.syntax.tools, index, end_tokens), value,
      style, builder);
}

}  // namespace nybble
