#include "text/grammar/reasoning_routes.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "text/reply/calls/syntaxes.h"
#include "text/reply/muse_messages.h"
#include "text/reply/tag_reader.h"
#include "text/reply/think_tags.h"
#include "text/reply/thought_channel.h"

namespace nybble {
namespace {

using enum ReplyStage::Kind;
using Tokens = std::vector<int32_t>;

ReplyStage think_tag_stage(const TokenIndex& index, std::span<const int32_t> prompt) {
  const ReplyStage answer = {kAnswer, {}, true};
  ReplyStage start = {kUndecided};
  const Tokenizer& tokenizer = index.tokenizer();
  for (const TagPair& pair : kThinkTagPairs) {
    // The end of reasoning whose tags are no tokens could not be followed, so it comes at once.
    if (!has_think_tokens(tokenizer) && prompt_ends_with(tokenizer, prompt, pair.open)) {
      return {kMarkup, {{tokenizer.encode(pair.close, false), answer}}};
    }
    const std::optional<int32_t> open = index.find(pair.open);
    const std::optional<int32_t> close = index.find(pair.close);
    if (!open || !close) continue;
    start.routes.push_back({{*open}, {kReasoning, {{{*close}, answer}}}});
    // MiniMax's way to skip the reasoning.
    start.routes.push_back({{*close}, answer});
  }
  // A tag before the last special token belongs to an earlier turn.
  for (const int32_t token : std::views::reverse(prompt)) {
    if (start.follow(token) || tokenizer.is_special(token)) break;
  }
  return start;
}

ReplyStage thought_channel_stage(const TokenIndex& index, std::span<const int32_t> prompt) {
  const std::optional<int32_t> open = index.find(kChannelBegin);
  const std::optional<int32_t> close = index.find(kChannelEnd);
  if (!open || !close) return {kUndecided};
  Tokens opening = index.tokenizer().encode(kChannelName, false);
  opening.insert(opening.begin(), *open);
  ReplyStage answer = {kAnswer, {}, true};
  ReplyStage reasoning = {kReasoning, {{{*close}, answer}}};
  ReplyStage stage = {kUndecided, {{opening, reasoning}}};

  // A tag before the last special token belongs to an earlier turn.
  const auto last = std::find_if(prompt.rbegin(), prompt.rend(), [&](int32_t token) {
    return token == open || token == close || index.tokenizer().is_special(token);
  });
  if (last != prompt.rend() && *last == close) return answer;
  if (last == prompt.rend() || *last != open) return stage;
  for (const int32_t token : std::span(last.base() - 1, prompt.end())) {
    if (!stage.follow(token)) return reasoning;
  }
  return stage;
}

// Of a reply that is a row of messages, each opened by <|start|>assistant, some fields and <|message|>.
struct MessageMarks {
  std::string_view reasoning_fields;
  std::string_view answer_fields;
  std::string_view end;
};

ReplyStage message_stage(const MessageMarks& marks, const TokenIndex& index, std::span<const int32_t> prompt) {
  if (!index.find("<|start|>") || !index.find("<|message|>") || !index.find(marks.end)) return {};
  const auto header = [&](std::string_view fields, std::string_view before = "") {
    return index.tokenizer().encode(fmt::format("{}<|start|>assistant{}<|message|>", before, fields), false);
  };
  const ReplyStage reasoning = {kReasoning, {{header(marks.answer_fields, marks.end), {kAnswer}}}};
  ReplyStage stage = {kMarkup, {{header(marks.reasoning_fields), reasoning}, {header(marks.answer_fields), {kAnswer}}}};

  const auto last_start = std::find(prompt.rbegin(), prompt.rend(), *index.find("<|start|>"));
  if (!prompt.empty() && prompt.back() == index.find(marks.end)) return stage;
  if (last_start == prompt.rend()) return {};
  for (const int32_t token : std::span(last_start.base() - 1, prompt.end())) {
    // In a message of some other kind there is no header left to write.
    if (!stage.follow(token) && stage.kind == kMarkup) return {};
  }
  return stage;
}

}  // namespace

bool ReplyStage::follow(int32_t token) {
  ReplyStage next = {kMarkup};
  for (const Route& route : routes) {
    if (route.tokens.front() != token) continue;
    if (route.tokens.size() == 1) {
      *this = ReplyStage(route.destination);  // a copy, since the route is part of this stage
      return true;
    }
    next.routes.push_back({Tokens(route.tokens.begin() + 1, route.tokens.end()), route.destination});
  }
  if (next.routes.empty()) return false;
  *this = std::move(next);
  return true;
}

CallOpener::CallOpener(ToolSyntax syntax, const TokenIndex& index)
    : tokenizer_(&index.tokenizer()), tag_(tag_that_ends_reasoning(syntax)), token_(index.find(tag_)) {}

std::optional<std::string> CallOpener::read(int32_t token) {
  if (tag_.empty() || token_) return token == token_ ? std::optional(std::string(tag_)) : std::nullopt;
  tail_ += tokenizer_->token_bytes(token);
  if (const size_t start = tail_.find(tag_); start != std::string::npos) return std::exchange(tail_, {}).substr(start);
  tail_.erase(0, tail_.size() - std::min(tail_.size(), tag_.size()));
  return std::nullopt;
}

ReplyStage first_stage(ReasoningSyntax syntax, const TokenIndex& index, std::span<const int32_t> prompt) {
  if (syntax == ReasoningSyntax::kThinkTags) return think_tag_stage(index, prompt);
  if (syntax == ReasoningSyntax::kGemma) return thought_channel_stage(index, prompt);
  if (syntax == ReasoningSyntax::kMuse) return message_stage({" to=self", " to=user", kMuseMessageEnd}, index, prompt);
  if (syntax != ReasoningSyntax::kHarmony || !index.find("<|channel|>")) return {};
  return message_stage({"<|channel|>analysis", "<|channel|>final", "<|end|>"}, index, prompt);
}

}  // namespace nybble
