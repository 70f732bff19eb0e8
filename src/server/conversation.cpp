#include "server/conversation.h"

#include <algorithm>

#include "base/json_value.h"
#include "base/strings.h"
#include "checkpoint/config.h"

namespace nybble::server {
namespace {

// Parts are joined as vLLM joins them for a template that takes text.
std::string read_content(const Setting& content) {
  if (!content.is_array()) return content.value_or<std::string>("");
  std::vector<std::string> texts;
  for (const Setting& part : content.items()) {
    const std::string type = part.is_string() ? "text" : part["type"].keyword(part["text"] ? "text" : "unknown");
    if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
      part.reject(fmt::format("is {:.40} input, but only text is supported", type));
    }
    texts.push_back((part.is_string() ? part : part["text"] | part["refusal"]).as<std::string>());
  }
  return join(texts, "\n");
}

// Templates want objects, and would quote a string again. A model may have written anything, so the rest stays text.
Json as_structure(const std::string& text) {
  try {
    Json parsed = parse_json(text, "");
    if (parsed.is_structured()) return parsed;
  } catch (const Error&) {
    return text;
  }
  return text;
}

Json read_message(const ServedModel& model, const Setting& given) {
  const std::string role = given["role"].as<std::string>();
  Json message = given.json();
  if (role == "developer" && model.template_source.find("developer") == std::string::npos) message["role"] = "system";
  message["content"] = read_content(given["content"]);
  message.erase("tool_calls");
  for (const Setting& call : given["tool_calls"].items()) {
    const Setting arguments = call["function"]["arguments"];
    Json function = {{"name", call["function"]["name"].as<std::string>()}, {"arguments", Json::object()}};
    if (arguments.is_string()) {
      if (const auto text = arguments.as<std::string>(); !text.empty()) function["arguments"] = as_structure(text);
    } else if (arguments) {
      function["arguments"] = arguments.json();
    }
    message["tool_calls"].push_back(
        {{"id", call["id"].value_or<std::string>("")}, {"type", "function"}, {"function", function}});
  }
  return message;
}

// gpt-oss's template drops all but a leading system message, refuses a call with both reasoning and content, and
// quotes results.
Json suit_harmony(const Json& messages) {
  std::vector<std::string> instructions;
  Json suited = Json::array();
  for (Json message : messages) {
    const std::string content = message["content"];
    if (message["role"] == "system" || message["role"] == "developer") {
      instructions.push_back(content);
      continue;
    }
    if (message["role"] == "tool") message["content"] = as_structure(content);
    for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
      if (!message.contains("tool_calls") || content.empty() || !message[key].is_string()) continue;
      message[key] = message[key].get<std::string>() + "\n" + content;
      message["content"] = "";
    }
    suited.push_back(std::move(message));
  }
  if (!instructions.empty())
    suited.insert(suited.begin(), Json{{"role", "system"}, {"content", join(instructions, "\n\n")}});
  return suited;
}

Json read_tools(const Setting& list) {
  Json tools = Json::array();
  for (const Setting& tool : list.items()) {
    require_keyword(tool["type"], "function");
    Json function = {{"name", tool["function"]["name"].as<std::string>()}, {"description", ""}};
    for (const auto& [key, value] : tool["function"].entries()) function[key] = value.json();
    if (const Setting parameters = tool["function"]["parameters"]; parameters && !parameters.is_object())
      parameters.reject("must be an object");
    tools.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return tools;
}

void apply_tool_choice(const Setting& body, Json tools, JobSpec& spec) {
  const Setting choice = body["tool_choice"];
  const std::string mode = choice.is_object() ? "named" : choice.keyword("auto");
  if (!choice.is_object() && mode != "auto" && mode != "none" && mode != "required")
    choice.reject("must be none, auto, required or a function");
  if (mode == "none" || (mode == "auto" && tools.empty())) {
    spec.reply.syntax.tools = ToolSyntax::kNone;
    return;
  }
  if (tools.empty()) choice.reject("needs tools");
  if (mode == "named") {
    const Json name = choice["function"]["name"].as<std::string>();
    const auto named =
        std::find_if(tools.begin(), tools.end(), [&](const Json& tool) { return tool["function"]["name"] == name; });
    if (named == tools.end()) choice.reject("names none of the tools");
    tools = Json::array({*named});
  }
  spec.reply.tools = spec.constraint.tools = std::make_shared<const Json>(std::move(tools));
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

// The prompt ends where the last message's text does, which a mark in it shows.
Prompt render_unfinished(const ChatTemplate& chat_template, Json variables) {
  const std::string mark = random_id();
  Json& content = variables["messages"].back()["content"];
  if (content.is_string()) content = content.get<std::string>() + mark;
  Prompt prompt = chat_template.render(variables);
  for (; !prompt.empty(); prompt.pop_back()) {
    const size_t end = prompt.back().text.rfind(mark);
    if (end == std::string::npos) continue;
    prompt.back().text.resize(end);
    return prompt;
  }
  fail("continue_final_message: the chat template leaves the last message out");
}

}  // namespace

JobSpec read_conversation(const ServedModel& model, const Setting& body) {
  return read_conversation(model, body, model.require_template());
}

JobSpec read_conversation(const ServedModel& model, const Setting& body, const ChatTemplate& chat_template) {
  if (!body["messages"].is_array() || body["messages"].items().empty())
    body["messages"].reject("must be a list of one or more messages");
  Json messages = Json::array();
  for (const Setting& message : body["messages"].items()) messages.push_back(read_message(model, message));
  const Json tools = read_tools(body["tools"]);
  const bool continues = body["continue_final_message"].value_or(false);
  const bool opens_reply = body["add_generation_prompt"].value_or(!continues);
  if (continues && opens_reply) body["continue_final_message"].reject("excludes add_generation_prompt");

  Json variables = Json::object();
  for (const auto& [key, value] : model.template_defaults.entries()) variables[key] = value.json();
  apply_reasoning_effort(model, body["reasoning_effort"], variables);
  constexpr size_t kMostVariables = 256;
  if (body["chat_template_kwargs"].json().size() > kMostVariables)
    body["chat_template_kwargs"].reject(fmt::format("may have {} keys", kMostVariables));
  for (const auto& [key, value] : body["chat_template_kwargs"].entries()) variables[key] = value.json();
  variables["messages"] =
      model.syntax.reasoning == ReasoningSyntax::kHarmony ? suit_harmony(messages) : std::move(messages);
  variables["tools"] = tools.empty() ? Json() : tools;
  variables["add_generation_prompt"] = opens_reply;
  if (body["documents"]) variables["documents"] = body["documents"].json();

  JobSpec spec{.max_tokens = (body["max_completion_tokens"] | body["max_tokens"]).optional<int>(),
               .reply = {model.syntax}};
  apply_tool_choice(body, tools, spec);
  spec.prompts = {{model.require_tokenizer().encode(continues ? render_unfinished(chat_template, variables)
                                                              : chat_template.render(variables))}};
  return spec;
}

}  // namespace nybble::server
