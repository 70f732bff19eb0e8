#include "text/template/chat_prompt.h"

#include <algorithm>
#include <array>
#include <functional>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/json_value.h"
#include "text/template/characters.h"
#include "text/template/control_tokens.h"
#include "text/template/harmony_prompt.h"
#include "text/template/history.h"
#include "text/template/request_parts.h"
#include "text/template/rewrites.h"

namespace nybble {
namespace {

// Added to the message that is continued, to show where its text ends. A template that trims also takes the space.
constexpr std::string_view kContinuationMark = "CONTINUE_FROM_HERE ";

using Rewrite = bool (*)(Json& request);

struct Remedy {
  RequestPart::Kind helps;
  Rewrite apply;
  // It changes who says what, which is better than an error only where that would end an agent's conversation.
  bool is_last_resort = false;
};

// For a template that leaves something out. Each is tried at most once, so a request is rendered a bounded number of
// times.
constexpr auto kRemedies = std::to_array<Remedy>({
    {RequestPart::Kind::kTool, open_with_user_turn, true},
    {RequestPart::Kind::kTool, list_tools_in_instructions},
    {RequestPart::Kind::kInstruction, embed_later_instructions},
    {RequestPart::Kind::kInstruction, join_instructions},
    {RequestPart::Kind::kCall, separate_calls},
    {RequestPart::Kind::kCall, open_with_user_turn, true},
    {RequestPart::Kind::kAssistantText, separate_text_from_calls},
    {RequestPart::Kind::kUserText, wrap_content_in_parts},
    {RequestPart::Kind::kAssistantText, drop_text_beside_calls, true},
    {RequestPart::Kind::kInstruction, embed_instructions, true},
    {RequestPart::Kind::kOtherText, quote_unclaimed_results, true},
});

// For a template that raises an error. Those that other templates would refuse come last.
constexpr auto kRepairs = std::to_array<Rewrite>(
    {shorten_call_ids, embed_later_instructions, join_instructions, separate_calls, quote_unclaimed_results,
     alternate_turns, simplify_tools, separate_text_from_calls, open_with_user_turn, spell_arguments});

struct Rendering {
  Prompt prompt;
  Prompt reply_opening;
  std::multiset<RequestPart::Kind> missing;
  std::optional<std::string> omission;
  bool moves_instructions = false;
};

bool is_content_of(const RequestPart* part, const Json& message) {
  return part != nullptr && part->message == &message && part->kind != RequestPart::Kind::kMessage;
}

// Ends the prompt where the text of the last message does. False if the template left that out.
bool cut_at_mark(Prompt& prompt, const RequestParts& parts, const Json& last_message) {
  const std::string_view word = kContinuationMark.substr(0, kContinuationMark.size() - 1);
  for (size_t i = prompt.size(); i-- > 0;) {
    std::string& text = prompt[i].text;
    const size_t mark = is_content_of(parts.of(prompt[i]), last_message) ? text.rfind(word) : std::string::npos;
    if (mark == std::string::npos) continue;
    const bool trims = !std::string_view(text).substr(mark).starts_with(kContinuationMark);
    text.resize(trims ? jinja::skip_space_backwards(text, mark) : mark);
    prompt.resize(i + 1);
    return true;
  }
  return false;
}

// `continued` is the assistant's message that the reply goes on with, or null.
Prompt find_reply_opening(const Prompt& prompt, const RequestParts& parts, const Json* continued) {
  Prompt opening;
  for (const PromptSpan& span : std::views::reverse(prompt)) {
    const RequestPart* part = parts.of(span);
    if (part != nullptr && part->message != nullptr && part->message != continued) break;
    if (span.author != Author::kUser) opening.push_back(span);
  }
  std::ranges::reverse(opening);
  return opening;
}

// Whether the prompt has a system message before a reply that came earlier.
bool moves_instructions(const Prompt& prompt, const RequestParts& parts) {
  const Json* latest = nullptr;
  for (const PromptSpan& span : prompt) {
    const RequestPart* part = parts.of(span);
    if (part == nullptr || part->message == nullptr) continue;
    if (part->kind == RequestPart::Kind::kInstruction) latest = std::max(latest, part->message, std::less());
    if ((*part->message)["role"] == "assistant" && std::less()(part->message, latest)) return true;
  }
  return false;
}

class Renderer {
 public:
  Renderer(const ChatTemplate& chat_template, Json request, const ChatPromptOptions& options)
      : template_(chat_template), request_(std::move(request)), options_(options) {}

  // The conversation as it is, if the template shows all of it. That keeps its prefix the same from turn to turn.
  Rendering run() {
    prepare();
    Rendering best = render_or_repair();
    if (options_.keeps_instructions_in_place && best.moves_instructions) try_rewrite(embed_later_instructions, best);
    for (const auto& [helps, apply, is_last_resort] : kRemedies) {
      if (!best.missing.contains(helps) || (is_last_resort && !is_of_agent())) continue;
      if (apply != list_tools_in_instructions) {
        try_rewrite(apply, best, is_last_resort);
      } else if (options_.may_list_tools && request_["tools"].is_array()) {
        tools_are_listed_ = true;
        if (!try_rewrite(apply, best)) break;
      }
    }
    return best;
  }

 private:
  void prepare() {
    Json& messages = request_["messages"];
    if (!template_.has_literal("developer")) {
      for (Json& message : messages) {
        if (message["role"] == "developer") message["role"] = "system";
      }
    }
    if (!template_.is_gpt_oss_own()) parse_call_arguments(messages);
    pair_results_with_calls(messages);
    if (options_.ids_name_functions) {
      // Kimi K2's first template numbers the calls of each turn by itself, and takes only a result's id as it is.
      const bool counts_in_turn = template_.source().find("':' + loop.index0") != std::string::npos;
      rename_calls(messages, [&](std::string_view name, size_t in_all, size_t in_turn) {
        return fmt::format("functions.{}:{}", name, counts_in_turn ? in_turn : in_all);
      });
    }
    Json& content = messages.back()["content"];
    if (options_.continue_final_message && content.is_string()) content.get_ref<std::string&>() += kContinuationMark;
  }

  bool is_of_agent() const {
    return (request_.contains("tools") && !request_["tools"].empty()) ||
           std::ranges::any_of(request_["messages"], [](const Json& message) { return count_calls(message) > 0; });
  }

  // The template may refuse our wording, which the user never sent. Then what it left out of theirs is the cause.
  bool try_rewrite(Rewrite apply, Rendering& best, bool must_help = false) {
    Json rewritten = request_;
    std::optional<Rendering> rendering = apply(rewritten) ? try_render(rewritten) : std::nullopt;
    if (!rendering || (must_help && rendering->missing.size() >= best.missing.size())) return false;
    request_ = std::move(rewritten);
    best = *std::move(rendering);
    return true;
  }

  Rendering render_or_repair() {
    try {
      return render(request_);
    } catch (const Error&) {
      std::optional<Rendering> repaired = repair();
      if (!repaired) throw;
      return *std::move(repaired);
    }
  }

  // An error does not say what would help. So repairs are added until the template takes the conversation, and then
  // each is left out again if it can be.
  std::optional<Rendering> repair() {
    std::vector<Rewrite> applied;
    std::optional<Rendering> rendering;
    Json repaired = request_;
    for (const Rewrite next : kRepairs) {
      if (rendering || !next(repaired)) continue;
      applied.push_back(next);
      rendering = try_render(repaired);
    }
    if (!rendering) return std::nullopt;
    for (size_t spared = applied.size() - 1; spared-- > 0;) {
      Json plainer = request_;
      for (const Rewrite other : applied) {
        if (other != applied[spared]) other(plainer);
      }
      if (std::optional<Rendering> other = try_render(plainer)) {
        rendering = std::move(other);
        repaired = std::move(plainer);
        applied.erase(applied.begin() + spared);
      }
    }
    request_ = std::move(repaired);
    return rendering;
  }

  std::optional<Rendering> try_render(const Json& request) const {
    try {
      return render(request);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  Rendering render(const Json& request) const {
    const RequestParts parts(request, !tools_are_listed_);
    const Json& last = request["messages"].back();
    Rendering result{.prompt = template_.is_gpt_oss_own() ? render_harmony(template_, request, parts.tracked())
                                                          : template_.render(request, parts.tracked())};
    result.moves_instructions = moves_instructions(result.prompt, parts);
    if (options_.continue_final_message && !cut_at_mark(result.prompt, parts, last)) {
      result.omission = "continue_final_message: the chat template leaves the last message out";
    }
    for (const RequestPart& part : parts.missing_from(result.prompt, template_)) {
      result.missing.insert(part.kind);
      if (!result.omission) result.omission = omission_of(part);
    }
    for (PromptSpan& span : result.prompt) {
      const RequestPart* part = parts.of(span);
      if (part != nullptr && part->kind == RequestPart::Kind::kAssistantText) span.author = Author::kAssistant;
    }
    const bool continues_reply = options_.continue_final_message && last["role"] == "assistant";
    result.reply_opening = find_reply_opening(result.prompt, parts, continues_reply ? &last : nullptr);
    return result;
  }

  const ChatTemplate& template_;
  Json request_;
  ChatPromptOptions options_;
  bool tools_are_listed_ = false;
};

}  // namespace

ChatPrompt make_chat_prompt(const ChatTemplate& chat_template, const Tokenizer& tokenizer, Json request,
                            const ChatPromptOptions& options) {
  Rendering rendering = Renderer(chat_template, std::move(request), options).run();
  if (options.finish) options.finish(rendering.prompt);
  const ControlTokens control_tokens(chat_template, rendering.prompt);
  const auto stays_text = [&](std::string_view token, Author author) {
    return control_tokens.stays_text(token, author);
  };
  ChatPrompt prompt;
  prompt.tokens = tokenizer.encode(rendering.prompt, options.add_special_tokens, stays_text);
  prompt.reply_opening = tokenizer.encode(rendering.reply_opening, false, stays_text);
  prompt.omission = std::move(rendering.omission);
  prompt.omits_instructions = rendering.missing.contains(RequestPart::Kind::kInstruction);
  return prompt;
}

}  // namespace nybble
