#include "serving/conversation.h"

#include <algorithm>

#include "base/error.h"
#include "serving/media_prompt.h"

namespace nybble {
namespace {

// This and the next two give the shapes that transformers hands to templates.
Json template_call(PastCall call) {
  Json function = {{"name", std::move(call.name)}};
  function["arguments"] = std::move(call.arguments);
  return {{"id", std::move(call.id)}, {"type", "function"}, {"function", std::move(function)}};
}

Json template_message(Message message) {
  Json object = {{"role", std::move(message.role)}, {"content", std::move(message.text)}};
  if (message.reasoning) object["reasoning"] = std::move(*message.reasoning);
  if (message.call_id) object["tool_call_id"] = std::move(*message.call_id);
  for (const auto& [key, value] : message.other_keys.items()) object[key] = std::move(value);
  for (PastCall& call : message.calls) object["tool_calls"].push_back(template_call(std::move(call)));
  return object;
}

Json template_tools(std::span<const Tool> tools) {
  Json list;
  for (const Tool& tool : tools) {
    Json function = {{"name", tool.name}, {"description", ""}};
    function.update(tool.definition);
    list.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return list;
}

void apply_reasoning_effort(const ServedModel& model, ReasoningEffort effort, Json& variables) {
  using enum ReasoningEffort;
  if (model.syntax.reasoning == ReasoningSyntax::kHarmony) effort = std::clamp(effort, kLow, kHigh);
  variables["reasoning_effort"] = kReasoningEfforts[static_cast<size_t>(effort)];
  // Each family has its own switch.
  if (effort == kNone)
    variables.update({{"enable_thinking", false}, {"thinking", false}, {"thinking_mode", "disabled"}});
}

Json template_variables(const ServedModel& model, Conversation conversation) {
  Json variables = Json::object();
  for (const auto& [key, value] : model.template_defaults.entries()) variables[key] = value.json();
  if (conversation.effort) apply_reasoning_effort(model, *conversation.effort, variables);
  for (const auto& [key, value] : conversation.variables.items()) variables[key] = std::move(value);
  variables.erase("continue_final_message");

  Json messages = Json::array();
  for (Message& message : conversation.messages) messages.push_back(template_message(std::move(message)));
  variables["messages"] = std::move(messages);
  variables["tools"] = template_tools(conversation.tools);
  variables["documents"] = conversation.documents.empty() ? Json() : Json(std::move(conversation.documents));
  variables["add_generation_prompt"] = conversation.opens_reply;
  return variables;
}

}  // namespace

std::shared_ptr<const Json> Conversation::callable_tools() const {
  if (!may_call()) return nullptr;
  std::vector<Tool> allowed;
  allowed.reserve(tool_choice.allowed.size());
  for (const size_t index : tool_choice.allowed) allowed.push_back(tools.at(index));
  return std::make_shared<const Json>(template_tools(allowed.empty() ? tools : allowed));
}

size_t Conversation::count_past_calls() const {
  size_t count = 0;
  for (const Message& message : messages) count += message.calls.size();
  return count;
}

PromptInput render_conversation(const ServedModel& model, Conversation conversation) {
  const ChatTemplate& chat_template =
      conversation.chat_template != nullptr ? *conversation.chat_template : model.require_template();
  const ChatPromptOptions options{.continue_final_message = conversation.continues,
                                  .add_special_tokens = conversation.adds_special_tokens,
                                  .may_list_tools = conversation.must_call() || !conversation.may_call(),
                                  .ids_name_functions = model.syntax.tools == ToolSyntax::kKimi,
                                  .keeps_instructions_in_place = !conversation.tools.empty()};
  MemoryClaim memory(model.request_memory);
  const std::vector<MediaItem> items = conversation.attachments.read(model.media, model.limits.context, memory);
  std::vector<MediaSpan> media;
  ChatPrompt prompt = make_media_chat_prompt(chat_template, model.require_tokenizer(),
                                             template_variables(model, std::move(conversation)), options, items, media);
  if (prompt.omission) fail("{}", *prompt.omission);
  return {.tokens = std::move(prompt.tokens),
          .reply_opening = std::move(prompt.reply_opening),
          .is_chat = true,
          .media = std::move(media)};
}

void require_template_variables(const Setting& variables) {
  // transformers would take these for its own options, and never show them to the template.
  for (const char* name : {"messages", "conversation", "chat_template", "tokenize", "padding", "truncation",
                           "max_length", "tokenizer_kwargs", "return_dict", "return_tensors",
                           "return_assistant_tokens_mask", "sanitize_control_tokens"}) {
    if (variables[name]) variables[name].reject("is reserved, and cannot be a variable of the chat template");
  }
}

}  // namespace nybble
