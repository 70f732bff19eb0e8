#include "text/template/request_parts.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/json_value.h"
#include "base/strings.h"
#include "text/template/characters.h"
#include "text/template/rewrites.h"

namespace nybble {
namespace {

using PartKind = RequestPart::Kind;

std::string_view without_leading_space(std::string_view text) { return text.substr(jinja::skip_space(text, 0)); }

// The first string in the value that is not blank; empty if there is none.
std::string_view first_text(const Json& value) {
  if (value.is_string()) return without_leading_space(value.get_ref<const std::string&>());
  if (!value.is_structured() || (value.size() == 2 && value.contains(kAttachedKey))) return {};
  for (const Json& inner : value) {
    if (const std::string_view text = first_text(inner); !text.empty()) return text;
  }
  return {};
}

// Templates cut earlier reasoning out of an assistant's content, which may leave nothing.
bool is_only_reasoning(std::string_view text) {
  text = text.substr(0, jinja::skip_space_backwards(text, text.size()));
  return text.ends_with("</think>") || text.ends_with("</mm:think>") || text.ends_with("<channel|>");
}

// Some templates take a word such as /no_think out of a message, and obey it.
bool is_only_a_switch(std::string_view text, const ChatTemplate& chat_template) {
  return text.starts_with('/') &&
         chat_template.has_literal(text.substr(0, jinja::skip_space_backwards(text, text.size())));
}

bool must_be_shown(const RequestPart& part, const ChatTemplate& chat_template) {
  if (part.kind == PartKind::kMessage) return false;
  const std::string_view text = first_text(*part.value);
  if (part.kind == PartKind::kAssistantText && is_only_reasoning(text)) return false;
  return !text.empty() && !(part.value->is_string() && is_only_a_switch(text, chat_template));
}

PartKind kind_of_content(const Json& message) {
  if (is_instruction(message)) return PartKind::kInstruction;
  if (message["role"] == "assistant") return PartKind::kAssistantText;
  return message["role"] == "user" ? PartKind::kUserText : PartKind::kOtherText;
}

// The start of a text, for an error.
std::string opening_words(std::string_view text) {
  constexpr size_t kMaxBytes = 40;
  size_t end = 0;
  while (end < std::min(text.size(), kMaxBytes)) end = jinja::character_at(text, end).end;
  return fmt::format("'{}{}'", escape_controls(text.substr(0, end)), end < text.size() ? "..." : "");
}

}  // namespace

RequestParts::RequestParts(const Json& request, bool with_tools) {
  for (const Json& message : request["messages"]) {
    add(PartKind::kMessage, message, &message);
    const Json& content = message["content"];
    const bool is_one_part = content.is_array() && content.size() == 1 && content.front().contains("text");
    add(kind_of_content(message), is_one_part && message["role"] != "tool" ? content.front()["text"] : content,
        &message);
    add_list(PartKind::kCall, message, "tool_calls", &message);
    add_list(PartKind::kTool, message, "tools", &message);
  }
  if (with_tools) add_list(PartKind::kTool, request, "tools");
  add_list(PartKind::kDocument, request, "documents");
}

void RequestParts::add(PartKind kind, const Json& value, const Json* message) {
  parts_.push_back({kind, &value, message});
  tracked_[&value] = parts_.size();
}

void RequestParts::add_list(PartKind kind, const Json& owner, const char* key, const Json* message) {
  if (!owner.contains(key) || !owner[key].is_array()) return;
  // A template that prints only a call's id, or a tool's type, has shown nothing of it.
  for (const Json& item : owner[key]) {
    add(kind, kind != PartKind::kDocument && item.contains("function") ? item["function"] : item, message);
  }
}

std::vector<RequestPart> RequestParts::missing_from(const Prompt& prompt, const ChatTemplate& chat_template) const {
  std::vector<bool> shown(parts_.size() + 1);
  for (const PromptSpan& span : prompt) shown[span.source] = true;
  std::vector<RequestPart> missing;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (!shown[i + 1] && must_be_shown(parts_[i], chat_template)) missing.push_back(parts_[i]);
  }
  return missing;
}

std::string omission_of(const RequestPart& part) {
  const std::string words = opening_words(first_text(*part.value));
  if (part.kind == PartKind::kTool) return fmt::format("tools: the chat template would leave out the tool {}", words);
  if (part.kind == PartKind::kDocument) {
    return fmt::format("documents: the chat template would leave out the document {}", words);
  }
  if (part.kind == PartKind::kCall) {
    return fmt::format("messages: the chat template would leave out the tool call {}", words);
  }
  return fmt::format("messages: the chat template would leave out the message {}, whose role is {}", words,
                     opening_words(first_text((*part.message)["role"])));
}

}  // namespace nybble
