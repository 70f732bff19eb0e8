#include "serving/conversation.h"

#include <algorithm>

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "serving/chat_messages.h"
#include "text/template/chat_prompt.h"

namespace nybble {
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

void apply_tool_choice(const Setting& body, const Json& all_tools, JobSpec& spec) {
  const Setting choice = body["tool_choice"];
  const std::string mode = choice.is_object() ? "named" : choice.keyword("auto");
  if (!choice.is_object() && mode != "auto" && mode != "none" && mode != "required")
    choice.reject("must be none, auto, required or a function");
  if (mode == "none" || (mode == "auto" && all_tools.empty())) {
    spec.reply.syntax.tools = ToolSyntax::kNone;
    return;
  }
  if (all_tools.empty()) choice.reject("needs tools");
  auto named = all_tools.end();
  if (mode == "named") {
    const Json name = choice["function"]["name"].as<std::string>();
    named = std::find_if(all_tools.begin(), all_tools.end(),
                         [&](const Json& tool) { return tool["function"]["name"] == name; });
    if (named == all_tools.end()) choice.reject("names none of the tools");
  }
  spec.reply.tools = spec.constraint.tools =
      std::make_shared<const Json>(mode == "named" ? Json::array({*named}) : all_tools);
  if (mode == "auto") return;
  spec.reply.forced_calls = true;
  spec.constraint.kind = ConstraintSpec::Kind::kCalls;
  spec.constraint.several_calls = mode == "required" && body["parallel_tool_calls"].value_or(true);
}

void apply_reasoning_effort(const ServedModel& model, const Setting& setting, Json& variables) {
  if (!setting) return;
  const bool is_low = is_one_of(setting, {"none", "minimal", "low"}, {"medium", "high", "xhigh", "max"});
  std::string effort = setting.keyword();
  if (model.syntax.reasoning == ReasoningSyntax::kHarmony && effort != "medium") effort = is_low ? "low" : "high";
  variables["reasoning_effort"] = effort;
  // Each family has its own switch.
  if (effort == "none")
    variables.update({{"enable_thinking", false}, {"thinking", false}, {"thinking_mode", "disabled"}});
}

Json read_variables(const ServedModel& model, const Setting& body) {
  const Setting given = body["chat_template_kwargs"];
  if (given.json().size() > kMaxTemplateVariables) given.reject(fmt::format("may have {} keys", kMaxTemplateVariables));
  require_template_variables(given);
  Json variables = Json::object();
  for (const auto& [key, value] : model.template_defaults.entries()) variables[key] = value.json();
  apply_reasoning_effort(model, body["reasoning_effort"], variables);
  for (const auto& [key, value] : given.entries()) variables[key] = value.json();
  variables.erase("continue_final_message");
  return variables;
}

}  // namespace

void require_template_variables(const Setting& variables) {
  // transformers would take these for its own options, and never show them to the template.
  for (const char* name : {"messages", "conversation", "chat_template", "tokenize", "padding", "truncation",
                           "max_length", "tokenizer_kwargs", "return_dict", "return_tensors",
                           "return_assistant_tokens_mask", "sanitize_control_tokens"}) {
    if (variables[name]) variables[name].reject("is reserved, and cannot be a variable of the chat template");
  }
}

JobSpec read_conversation(const ServedModel& model, const Setting& body) {
  return read_conversation(model, body, model.require_template());
}

JobSpec read_conversation(const ServedModel& model, const Setting& body, const ChatTemplate& chat_template) {
  refuse_other_prompt_fields(body);
  Json messages = read_messages(body["messages"]);
  if (model.syntax.reasoning == ReasoningSyntax::kHarmony) suit_harmony(messages);
  Json variables = read_variables(model, body);
  const auto field = [&](const char* name) { return field_or_variable(model, body, name); };
  Json tools = read_tools(field("tools"));
  Json documents = read_documents(field("documents"));
  const bool continues = field("continue_final_message").value_or(false);
  const bool opens_reply = field("add_generation_prompt").value_or(!continues);
  if (continues && opens_reply) field("continue_final_message").reject("excludes add_generation_prompt");

  JobSpec spec{.max_tokens = (body["max_completion_tokens"] | body["max_tokens"]).optional<int>(),
               .reply = {model.syntax}};
  apply_tool_choice(body, tools, spec);

  variables["messages"] = std::move(messages);
  variables["tools"] = tools.empty() ? Json() : std::move(tools);
  variables["documents"] = documents.empty() ? Json() : std::move(documents);
  variables["add_generation_prompt"] = opens_reply;
  const ChatPromptOptions options{.continue_final_message = continues,
                                  .add_special_tokens = body["add_special_tokens"].value_or(false),
                                  .may_list_tools = spec.reply.forced_calls || !spec.reply.tools};
  ChatPrompt prompt = make_chat_prompt(chat_template, model.require_tokenizer(), std::move(variables), options);
  if (prompt.omission) fail("{}", *prompt.omission);
  PromptInput& input = spec.prompts.emplace_back();
  input.tokens = std::move(prompt.tokens);
  input.is_chat = true;
  input.reply_opening = std::move(prompt.reply_opening);
  return spec;
}

}  // namespace nybble
