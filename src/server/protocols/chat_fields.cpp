#include "server/protocols/chat_fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/interruption.h"
#include "base/strings.h"
#include "checkpoint/config.h"

namespace nybble::server {
namespace {

constexpr size_t kMaxTemplateVariables = 256;

// These would shape the prompt, so /tokenize must refuse them too.
void refuse_other_prompt_fields(const Setting& body) {
  if (const Setting source = body["chat_template"]) {
    source.reject("is not supported in a request; start the server with --chat-template");
  }
  if (!body["functions"].json().empty()) body["functions"].reject("is not supported; send tools");
  if (const Setting call = body["function_call"]; call && call.json() != "none" && call.json() != "auto") {
    call.reject("is not supported; send tool_choice");
  }
}

// transformers takes these fields as keywords beside the template's variables, so clients send them in either place.
Setting field_or_variable(const ServedModel& model, const Setting& body, const char* name) {
  const Setting field = body[name];
  const Setting variable = body["chat_template_kwargs"][name];
  if (field && variable && field.json() != variable.json()) variable.reject(fmt::format("disagrees with {}", name));
  return field | variable | model.template_defaults[name];
}

// Chat completions put a URL in an object, Responses beside the type, and vLLM takes parts without a type too.
bool attach_part(const Setting& part, Attachments& attachments, std::string& text) {
  if (!part.is_object()) return false;
  if (part["file_id"]) part["file_id"].reject("is not supported; send the data inline");
  for (const auto& [key, modality] : {std::pair("image_url", Modality::kImage), {"audio_url", Modality::kAudio}}) {
    const Setting source = part[key];
    if (!source && part["type"].keyword() != key) continue;
    attachments.add(modality, part, source.is_object() ? source["url"] : source, false, text);
    return true;
  }
  if (!part["input_audio"]) return false;
  attachments.add(Modality::kAudio, part, part["input_audio"]["data"], true, text);
  return true;
}

std::string read_part(const Setting& part) {
  constexpr const char* kTaken = "but a part must be text, an image_url or an input_audio";
  if (part.is_string()) return part.as<std::string>();
  for (const char* medium : {"image", "video", "video_url", "file"}) {
    if (part[medium]) part.reject(fmt::format("is {} input, {}", medium, kTaken));
  }
  const std::string type = part["type"].keyword(part["text"] ? "text" : "unknown");
  if (type == "refusal" || type == "thinking") return (part[type] | part["text"]).as<std::string>();
  if (type != "text" && type != "input_text" && type != "output_text") {
    part.reject(fmt::format("is {:.40} input, {}", type, kTaken));
  }
  return part["text"].as<std::string>();
}

Message read_message(const Setting& given, Attachments& attachments) {
  if (given["audio"]) given["audio"].reject("is not supported: the model does not speak");
  Message message{.role = given["role"].as<std::string>(), .text = read_content(given["content"], attachments)};
  if (const std::string refusal = given["refusal"].value_or<std::string>(""); !refusal.empty())
    message.text += message.text.empty() ? refusal : "\n" + refusal;
  for (const Setting& call : given["tool_calls"].items()) {
    require_keyword(call["type"], "function");
    message.calls.push_back(read_call(call["id"].value_or<std::string>(""), call["function"]));
  }
  for (const auto& [key, value] : given.entries()) {
    if (key == "reasoning" && value.is_string()) {
      message.reasoning = value.as<std::string>();
    } else if (key == "tool_call_id" && value.is_string()) {
      message.call_id = value.as<std::string>();
    } else if (key != "role" && key != "content" && key != "tool_calls" && key != "function_call") {
      message.other_keys[key] = value.json();
    }
  }
  return message;
}

std::vector<Message> read_messages(const Setting& list, Attachments& attachments) {
  const std::vector<Setting> items = list.items();
  if (!list.is_array() || items.empty()) list.reject("must be a list of one or more messages");
  std::vector<Message> messages;
  // OpenAI's older function_call, and the message of the role "function" that answers it, become a tool's.
  std::string older_call_id;
  for (const Setting& given : items) {
    Message& message = messages.emplace_back(read_message(given, attachments));
    if (!older_call_id.empty() && message.role == "function") {
      message.role = "tool";
      message.call_id = older_call_id;
    }
    const Setting older_call = given["function_call"];
    older_call_id = older_call ? fmt::format("call{:05}", messages.size()) : "";
    if (older_call) message.calls.push_back(read_call(older_call_id, older_call));
  }
  return messages;
}

}  // namespace

Conversation read_conversation(const ServedModel& model, const Setting& body) {
  model.require_tokenizer();  // first, since no change to the request would help
  Conversation conversation;
  conversation.messages = read_messages(body["messages"], conversation.attachments);
  conversation.effort = read_reasoning_effort(body["reasoning_effort"]);
  read_template_fields(model, body, conversation);
  for (const Setting& tool : field_or_variable(model, body, "tools").items()) {
    require_keyword(tool["type"], "function");
    conversation.tools.push_back(read_tool(tool["function"]));
  }
  const Setting choice = body["tool_choice"];
  if (choice.is_object() && choice["type"].keyword() == "allowed_tools") {
    conversation.tool_choice = read_allowed_tools(
        choice["allowed_tools"], conversation.tools,
        [](const Setting& entry) { return std::vector{entry["function"]["name"].as<std::string>()}; });
  } else {
    conversation.tool_choice =
        read_tool_choice(choice, choice.is_object() ? choice["function"]["name"] : Setting(), conversation.tools);
  }
  conversation.tool_choice.allows_several = body["parallel_tool_calls"].value_or(true);
  return conversation;
}

void read_template_fields(const ServedModel& model, const Setting& body, Conversation& conversation) {
  refuse_other_prompt_fields(body);
  const Setting variables = body["chat_template_kwargs"];
  if (variables.json().size() > kMaxTemplateVariables)
    variables.reject(fmt::format("may have {} keys", kMaxTemplateVariables));
  require_template_variables(variables);
  for (const auto& [key, value] : variables.entries()) conversation.variables[key] = value.json();

  const auto field = [&](const char* name) { return field_or_variable(model, body, name); };
  const Setting documents = field("documents");
  if (documents && !documents.is_array()) documents.reject("must be a list of objects");
  for (const Setting& document : documents.items()) {
    if (!document.is_object()) document.reject("must be an object");
    conversation.documents.push_back(document.json());
  }
  conversation.continues = conversation.continues || field("continue_final_message").value_or(false);
  conversation.opens_reply = field("add_generation_prompt").value_or(!conversation.continues);
  if (conversation.continues && conversation.opens_reply)
    field("continue_final_message").reject("excludes add_generation_prompt");
  conversation.attachments.processor_kwargs = read_processor_kwargs(body);
  conversation.adds_special_tokens = body["add_special_tokens"].value_or(false);
}

Setting read_processor_kwargs(const Setting& body) {
  Setting kwargs = body["mm_processor_kwargs"];
  if (kwargs && !kwargs.is_object()) kwargs.reject("must be an object");
  return kwargs;
}

// Parts are joined as vLLM joins them for a template that takes text.
std::string read_content(const Setting& content, Attachments& attachments) {
  if (!content.is_array()) return content.value_or<std::string>("");
  std::string text;
  for (const Setting& part : content.items()) {
    if (!attach_part(part, attachments, text)) attachments.add_text(read_part(part), text);
  }
  return text;
}

PastCall read_call(std::string id, const Setting& function) {
  PastCall call{std::move(id), function["name"].as<std::string>()};
  call.arguments = function["arguments"].json();
  return call;
}

Tool read_tool(const Setting& function) {
  Tool tool{function["name"].as<std::string>()};
  if (const Setting parameters = function["parameters"]; parameters && !parameters.is_object())
    parameters.reject("must be an object");
  for (const auto& [key, value] : function.entries()) tool.definition[key] = value.json();
  return tool;
}

ToolChoice read_tool_choice(const Setting& choice, const Setting& name, const std::vector<Tool>& tools) {
  using enum ToolChoice::Mode;
  if (!choice.is_object()) {
    const std::string mode = choice.keyword("auto");
    if (mode == "auto" || mode == "none") return {mode == "auto" ? kAuto : kNone};
    if (mode != "required") choice.reject("must be none, auto, required or a function");
  }
  if (tools.empty()) choice.reject("needs tools");
  if (!choice.is_object()) return {kRequired};
  return {kNamed, choose_tools(choice, {name.as<std::string>()}, tools).allowed};
}

ToolChoice choose_tools(const Setting& where, const std::vector<std::string>& names, const std::vector<Tool>& tools) {
  std::map<std::string_view, size_t> places;
  for (size_t place = 0; place < tools.size(); ++place) places.emplace(tools[place].name, place);
  ToolChoice choice;
  for (const std::string& name : names) {
    const auto found = places.find(name);
    if (found == places.end())
      where.reject(fmt::format("names none of the tools with '{:.80}'", escape_controls(name)));
    choice.allowed.insert(found->second);
  }
  return choice;
}

ToolChoice read_allowed_tools(const Setting& allowed, const std::vector<Tool>& tools,
                              FunctionRef<std::vector<std::string>(const Setting& entry)> names_of) {
  const Setting list = allowed["tools"];
  if (!list.is_array()) list.reject("must be a list of tools");
  std::set<std::string> names;
  for (const Setting& entry : list.items()) {
    Interruption::check();
    for (std::string& name : names_of(entry)) names.insert(std::move(name));
  }
  ToolChoice choice = choose_tools(list, {names.begin(), names.end()}, tools);
  const bool is_required = allowed["mode"] && is_one_of(allowed["mode"], {"required"}, {"auto"});
  if (is_required && names.empty()) list.reject("must name a tool, since a call is required");
  if (is_required) choice.mode = ToolChoice::Mode::kRequired;
  if (names.empty()) choice.mode = ToolChoice::Mode::kNone;
  return choice;
}

std::optional<ReasoningEffort> read_reasoning_effort(const Setting& effort) {
  if (!effort || !is_one_of(effort, kReasoningEfforts, {})) return std::nullopt;
  return static_cast<ReasoningEffort>(std::ranges::find(kReasoningEfforts, effort.keyword()) -
                                      kReasoningEfforts.begin());
}

}  // namespace nybble::server
