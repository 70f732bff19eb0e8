#include "text/grammar/reasoning_routes.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "text/reply/thought_channel.h"

namespace nybble {
namespace {

using enum ReplyStage::Kind;
using Tokens = std::vector<int32_t>;

ReplyStage think_tag_stage(const TokenIndex& index, std::span<const int32_t> prompt) {
  const ReplyStage answer = {kAnswer, {}, true};
  ReplyStage start = {kUndecided};
  for (const char* name : {"think", "mm:think"}) {
    const std::optional<int32_t> open = index.find(fmt::format("<{}>", name));
    const std::optional<int32_t> close = index.find(fmt::format("</{}>", name));
    if (!open || !close) continue;
    start.routes.push_back({{*open}, {kReasoning, {{{*close}, answer}}}});
    // MiniMax's way to skip the reasoning.
    start.routes.push_back({{*close}, answer});
  }
  // A tag before the last special token belongs to an earlier turn.
  for (const int32_t token : std::views::reverse(prompt)) {
    if (start.follow(token) || index.tokenizer().is_special(token)) break;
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

ReplyStage harmony_stage(const TokenIndex& index, std::span<const int32_t> prompt) {
  for (const char* mark : {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"}) {
    if (!index.find(mark)) return {};
  }
  const auto header = [&](std::string_view channel, std::string_view before = "") {
    return index.tokenizer().encode(fmt::format("{}<|start|>assistant<|channel|>{}<|message|>", before, channel),
                                    false);
  };
  const ReplyStage reasoning = {kReasoning, {{header("final", "<|end|>"), {kAnswer}}}};
  ReplyStage stage = {kMarkup, {{header("analysis"), reasoning}, {header("final"), {kAnswer}}}};

  const auto last_start = std::find(prompt.rbegin(), prompt.rend(), *index.find("<|start|>"));
  if (!prompt.empty() && prompt.back() == index.find("<|end|>")) return stage;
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

ReplyStage first_stage(ReasoningSyntax syntax, const TokenIndex& index, std::span<const int32_t> prompt) {
  if (syntax == ReasoningSyntax::kThinkTags) return think_tag_stage(index, prompt);
  if (syntax == ReasoningSyntax::kGemma) return thought_channel_stage(index, prompt);
  return syntax == ReasoningSyntax::kHarmony ? harmony_stage(index, prompt) : ReplyStage{};
}

}  // namespace nybble
