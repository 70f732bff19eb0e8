#include "text/grammar/spelled_calls.h"

#include <algorithm>
#include <set>
#include <utility>

#include "text/grammar/call_speller.h"
#include "text/grammar/reasoning_routes.h"
#include "text/grammar/value_matcher.h"
#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

struct SpelledGrammar final : ReplyGrammar, std::enable_shared_from_this<SpelledGrammar> {
  std::unique_ptr<TokenConstraint> start(std::span<const int32_t> prompt) const override;

  bool starts_trigger(const std::string& text) const {
    const auto next = triggers.lower_bound(text);
    return next != triggers.end() && next->starts_with(text);
  }

  std::shared_ptr<const TokenIndex> index;
  std::vector<int32_t> end_tokens;
  std::vector<int32_t> markup;
  ReasoningSyntax reasoning = ReasoningSyntax::kNone;
  std::set<std::string> triggers;
  bool only_at_start = false;  // of the answer, and then white space in a trigger does not count
  bool is_llama = false;       // whose calls may also follow each other, or its tag
  std::optional<int32_t> python_tag;
  CallOpener opener;
  std::vector<int32_t> bad_calls;  // tokens that hold a whole trigger, and go on with what is no call
  Grammar grammar;
  NodeId root = 0;  // which starts with the trigger
};

class SpelledConstraint final : public TokenConstraint {
 public:
  SpelledConstraint(std::shared_ptr<const SpelledGrammar> calls, std::span<const int32_t> prompt)
      : calls_(std::move(calls)), matcher_(calls_->grammar, *calls_->index, calls_->end_tokens, calls_->markup) {
    state_.opener = calls_->opener;
    // Gemma may reason again later, and its call counts wherever it stands.
    if (calls_->reasoning != ReasoningSyntax::kGemma)
      state_.stage = first_stage(calls_->reasoning, *calls_->index, prompt);
  }

  bool fill_mask(std::span<uint32_t> mask) override {
    if (state_.in_call) {
      matcher_.fill_mask(mask, calls_->end_tokens);
      return true;
    }
    std::vector<int32_t> forbidden = bad_starts();
    if (state_.stage.kind != ReplyStage::Kind::kReasoning)
      std::ranges::copy(calls_->bad_calls, std::back_inserter(forbidden));
    if (forbidden.empty()) return false;
    calls_->index->fill_with_any_token(mask);
    for (const int32_t token : forbidden) forbid_token(mask, token);
    return true;
  }

  void accept(int32_t token) override {
    if (state_.in_call) {
      matcher_.accept(token);
      state_.in_call = !matcher_.is_over();
      return;
    }
    const Tokenizer& tokenizer = calls_->index->tokenizer();
    if (state_.stage.kind == ReplyStage::Kind::kReasoning) {
      if (const std::optional<std::string> opened = state_.opener.read(token)) {
        state_.stage = {};
        return read_free_text(*opened);
      }
    }
    if (state_.stage.follow(token) || state_.stage.kind == ReplyStage::Kind::kReasoning) return;
    if (token == calls_->python_tag) {
      state_ = {};
      return;
    }
    if (tokenizer.is_special(token) && std::ranges::count(calls_->markup, token) == 0) return;
    const std::string_view bytes = tokenizer.token_bytes(token);
    if (!is_blank(bytes)) state_.stage = {};
    read_free_text(bytes);
  }

  void mark() override {
    marked_ = state_;
    matcher_.mark();
  }

  void rewind() override {
    state_ = std::move(marked_);
    matcher_.rewind();
  }

 private:
  struct State {
    ReplyStage stage;
    CallOpener opener;
    std::string held;  // the start of a trigger
    bool is_past_start = false;
    bool in_call = false;
  };

  void read_free_text(std::string_view bytes) {
    std::string& held = state_.held;
    for (size_t i = 0; i < bytes.size(); ++i) {
      if (calls_->only_at_start && (state_.is_past_start || is_space(bytes[i]))) continue;
      if (calls_->is_llama && held.empty() && (bytes[i] == '[' || is_call_separator(bytes[i]))) continue;
      held += bytes[i];
      while (!calls_->starts_trigger(held)) {
        held.erase(0, calls_->only_at_start ? held.size() : 1);
        state_.is_past_start = true;
      }
      if (!calls_->triggers.contains(held)) continue;
      matcher_.start(calls_->root);
      matcher_.accept(std::exchange(held, {}).append(bytes.substr(i + 1)));
      state_.is_past_start = !calls_->is_llama;
      state_.in_call = !matcher_.is_over();
      return;
    }
  }

  // The tokens that would finish a trigger and go on with what is no call.
  std::vector<int32_t> bad_starts() {
    const std::string& held = state_.held;
    std::vector<int32_t> tokens;
    if (held.empty()) return tokens;
    for (auto trigger = calls_->triggers.lower_bound(held);
         trigger != calls_->triggers.end() && trigger->starts_with(held); ++trigger) {
      std::ranges::copy(calls_->index->tokens_extending(std::string_view(*trigger).substr(held.size())),
                        std::back_inserter(tokens));
    }
    if (tokens.empty()) return tokens;
    matcher_.start(calls_->root);
    matcher_.accept(held);
    std::erase_if(tokens, [&](int32_t token) { return matcher_.takes(token); });
    return tokens;
  }

  std::shared_ptr<const SpelledGrammar> calls_;
  ValueMatcher matcher_;
  State state_;
  State marked_;
};

std::unique_ptr<TokenConstraint> SpelledGrammar::start(std::span<const int32_t> prompt) const {
  return std::make_unique<SpelledConstraint>(shared_from_this(), prompt);
}

std::vector<int32_t> find_bad_calls(const SpelledGrammar& calls) {
  std::vector<int32_t> tokens;
  ValueMatcher matcher(calls.grammar, *calls.index, calls.end_tokens);
  for (const int32_t token : calls.index->tag_holders()) {
    const std::string_view bytes = calls.index->tokenizer().token_bytes(token);
    for (const std::string& trigger : calls.triggers) {
      const size_t start = bytes.find(trigger);
      if (start == std::string_view::npos) continue;
      matcher.start(calls.root);
      matcher.accept(bytes.substr(start));
      if (matcher.has_refused()) tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace

std::shared_ptr<const ReplyGrammar> compile_spelled_calls(const ConstraintSpec& spec, const CallStyle& style,
                                                          std::shared_ptr<const TokenIndex> index,
                                                          std::vector<int32_t> end_tokens) {
  const std::vector<ToolSchema> tools = read_tool_schemas(*spec.tools);
  auto calls = std::make_shared<SpelledGrammar>();
  calls->markup = special_tokens_of(style, *index);
  calls->index = std::move(index);
  calls->end_tokens = std::move(end_tokens);
  calls->reasoning = spec.syntax.reasoning;
  calls->only_at_start = style.trigger.empty();
  calls->is_llama = style.arguments == CallStyle::Arguments::kLlama;
  calls->opener = CallOpener(style.syntax, *calls->index);
  if (calls->is_llama) {
    // JSON that starts in another way is an answer.
    calls->python_tag = calls->index->find(kPythonTag);
    calls->triggers = {R"({"type":"function")", R"({"parameters")", R"({"arguments")"};
    for (const ToolSchema& tool : tools) calls->triggers.insert(R"({"name":)" + json_quote(tool.name));
  } else if (calls->only_at_start) {
    // With no mark of its own, a list shows itself by its first name.
    for (const ToolSchema& tool : tools)
      calls->triggers.insert(std::string(style.list.open).append(tool.name).append(style.name.close));
  } else {
    calls->triggers.emplace(style.trigger);
    if (!style.other_trigger.empty()) calls->triggers.emplace(style.other_trigger);
  }
  GrammarBuilder builder;
  // The token that ends a call often holds the line feed after it.
  calls->root = builder.root(spell_strict_call(style, tools, builder), 0, 1);
  calls->bytes = builder.budget().bytes();
  calls->grammar = std::move(builder.grammar());
  if (!calls->only_at_start) calls->bad_calls = find_bad_calls(*calls);
  return calls;
}

}  // namespace nybble
