#include "text/template/chat_prompt.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/json_value.h"
#include "text/template/characters.h"
#include "text/template/control_tokens.h"
#include "text/template/request_parts.h"
#include "text/template/rewrites.h"

namespace nybble {
namespace {

// Added to the message that is continued, to show where its text ends. A template that trims also takes the space.
constexpr std::string_view kContinuationMark = "CONTINUE_FROM_HERE ";

struct Rewrite {
  RequestPart::Kind helps;
  bool (*apply)(Json& request);
};

// Each is tried at most once, so a request is rendered a bounded number of times.
constexpr std::array<Rewrite, 5> kRewrites = {{
    {RequestPart::Kind::kTool, list_tools_in_instructions},
    {RequestPart::Kind::kInstruction, join_instructions},
    {RequestPart::Kind::kCall, separate_calls},
    {RequestPart::Kind::kAssistantText, separate_text_from_calls},
    {RequestPart::Kind::kUserText, wrap_content_in_parts},
}};

struct Rendering {
  Prompt prompt;
  Prompt reply_opening;
  std::set<RequestPart::Kind> missing;
  std::optional<std::string> omission;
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

class Renderer {
 public:
  Renderer(const ChatTemplate& chat_template, Json request, const ChatPromptOptions& options)
      : template_(chat_template), request_(std::move(request)), options_(options) {}

  // The conversation as it is, if the template shows all of it. That keeps its prefix the same from turn to turn.
  Rendering run() {
    prepare();
    Rendering best = render_or_join();
    for (const Rewrite& rewrite : kRewrites) {
      if (!best.missing.contains(rewrite.helps)) continue;
      if (rewrite.helps == RequestPart::Kind::kTool) {
        if (!options_.may_list_tools || !request_["tools"].is_array()) continue;
        tools_are_listed_ = true;
      }
      if (!rewrite.apply(request_)) continue;
      try {
        best = render();
      } catch (const Error&) {
        // The template refuses our wording, which the user never sent. What it left out of theirs is the cause.
        break;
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
    Json& content = messages.back()["content"];
    if (options_.continue_final_message && content.is_string()) content.get_ref<std::string&>() += kContinuationMark;
  }

  // Many templates raise an error for a system message that is not the first.
  Rendering render_or_join() {
    try {
      return render();
    } catch (const Error&) {
      if (!join_instructions(request_)) throw;
    }
    return render();
  }

  Rendering render() const {
    const RequestParts parts(request_, !tools_are_listed_);
    const Json& last = request_["messages"].back();
    Rendering result{.prompt = template_.render(request_, parts.tracked())};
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
