#include "text/grammar/message_calls.h"

#include <algorithm>

#include "text/grammar/call_speller.h"
#include "text/grammar/reasoning_routes.h"
#include "text/grammar/value_matcher.h"
#include "text/reply/calls/function_name.h"
#include "text/reply/muse_messages.h"
#include "text/reply/tag_reader.h"

namespace nybble {
namespace {

// The parsers know a header's marks by their ids, so headers are sequences of tokens, and not a part of the grammar.
struct MessageGrammar final : ReplyGrammar, std::enable_shared_from_this<MessageGrammar> {
  std::unique_ptr<TokenConstraint> start(std::span<const int32_t> prompt) const override;

  std::shared_ptr<const TokenIndex> index;
  std::vector<int32_t> end_tokens;
  ReasoningSyntax reasoning = ReasoningSyntax::kNone;
  std::vector<int32_t> lead;                       // from the end of a message to the next one's role
  std::vector<int32_t> reasoning_header;           // these two start with the lead
  std::map<std::vector<int32_t>, NodeId> headers;  // each with the root of its body
  Grammar grammar;
};

class MessageConstraint final : public TokenConstraint {
 public:
  MessageConstraint(std::shared_ptr<const MessageGrammar> calls, bool is_reasoning)
      : calls_(std::move(calls)),
        matcher_(calls_->grammar, *calls_->index, calls_->end_tokens),
        state_{.header = is_reasoning ? std::vector<int32_t>() : calls_->lead, .has_reasoned = is_reasoning} {}

  bool fill_mask(std::span<uint32_t> mask) override {
    if (state_.in_body) {
      matcher_.fill_mask(mask, calls_->end_tokens);
    } else if (state_.header.empty()) {
      calls_->index->fill_with_text_tokens(mask);
      for (const int32_t token : calls_->end_tokens) forbid_token(mask, token);
      allow_token(mask, calls_->lead.front());
    } else {
      std::ranges::fill(mask, 0);
      if (!state_.has_reasoned) allow_next(calls_->reasoning_header, mask);
      auto entry = calls_->headers.lower_bound(state_.header);
      while (entry != calls_->headers.end() && allow_next(entry->first, mask)) ++entry;
    }
    return true;
  }

  void accept(int32_t token) override {
    if (state_.in_body) return matcher_.accept(token);
    if (state_.header.empty() && token != calls_->lead.front()) return;
    state_.header.push_back(token);
    if (state_.header == calls_->reasoning_header) state_ = {.has_reasoned = true};
    const auto found = calls_->headers.find(state_.header);
    state_.in_body = found != calls_->headers.end();
    if (state_.in_body) matcher_.start(found->second);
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
    std::vector<int32_t> header;  // empty in the reasoning
    bool has_reasoned = false;
    bool in_body = false;
  };

  // False unless the header so far is the start of this one.
  bool allow_next(const std::vector<int32_t>& header, std::span<uint32_t> mask) const {
    const auto [own, next] = std::ranges::mismatch(state_.header, header);
    if (own != state_.header.end() || next == header.end()) return false;
    allow_token(mask, *next);
    return true;
  }

  std::shared_ptr<const MessageGrammar> calls_;
  ValueMatcher matcher_;
  State state_;
  State marked_;
};

std::unique_ptr<TokenConstraint> MessageGrammar::start(std::span<const int32_t> prompt) const {
  const ReplyStage::Kind stage = first_stage(reasoning, *index, prompt).kind;
  const bool is_reasoning = stage == ReplyStage::Kind::kReasoning;
  const bool is_open = stage == ReplyStage::Kind::kMarkup && prompt_ends_with(index->tokenizer(), prompt, "assistant");
  return is_reasoning || is_open ? std::make_unique<MessageConstraint>(shared_from_this(), is_reasoning) : nullptr;
}

// gpt-oss names the recipient before or after the channel, and the content's type in one of three ways.
std::vector<std::string> harmony_call_fields(const std::string& name) {
  std::vector<std::string> fields;
  for (const char* type : {"", " json", " <|constrain|>json"}) {
    fields.push_back(fmt::format("<|channel|>commentary to=functions.{}{}", name, type));
    fields.push_back(fmt::format(" to=functions.{}<|channel|>commentary{}", name, type));
  }
  return fields;
}

}  // namespace

std::shared_ptr<const ReplyGrammar> compile_message_calls(const ConstraintSpec& spec,
                                                          const std::shared_ptr<const TokenIndex>& index,
                                                          const std::vector<int32_t>& end_tokens) {
  const bool is_harmony = spec.syntax.tools == ToolSyntax::kHarmony;
  const std::string_view end = is_harmony ? "<|end|>" : kMuseMessageEnd;
  if (!is_harmony && spec.syntax.tools != ToolSyntax::kMuse) return nullptr;
  if (!index->find(end) || !index->find("<|start|>") || !index->find("<|message|>")) return nullptr;

  auto calls = std::make_shared<MessageGrammar>();
  calls->index = index;
  calls->end_tokens = end_tokens;
  calls->reasoning = is_harmony ? ReasoningSyntax::kHarmony : ReasoningSyntax::kMuse;
  calls->lead = index->tokenizer().encode(fmt::format("{}<|start|>assistant", end), false);
  GrammarBuilder builder;
  const auto header_of = [&](const std::string& fields) {
    builder.budget().spend(16 + fields.size() / 4);
    std::vector<int32_t> header = calls->lead;
    std::ranges::copy(index->tokenizer().encode(fields + "<|message|>", false), std::back_inserter(header));
    return header;
  };
  calls->reasoning_header = header_of(is_harmony ? "<|channel|>analysis" : " to=self");
  const ValueId any_object = compile_any_object(builder);
  for (const ToolSchema& tool : read_tool_schemas(*spec.tools)) {
    if (!is_function_name(tool.name))
      fail("{}: the function's name cannot be written in a message's header", tool.path);
    const NodeId body =
        builder.root(!is_harmony ? spell_calls(*find_call_style(spec.syntax.tools), {&tool, 1}, {false, true}, builder)
                                 : (tool.strict ? compile_arguments(tool, builder) : any_object));
    for (const std::string& fields : is_harmony ? harmony_call_fields(tool.name) : std::vector{" to=" + tool.name})
      calls->headers.emplace(header_of(fields), body);
  }
  calls->bytes = builder.budget().bytes();
  calls->grammar = std::move(builder.grammar());
  return calls;
}

}  // namespace nybble
