#include "serving/chat_messages.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/json_value.h"
#include "base/strings.h"
#include "checkpoint/config.h"

namespace nybble {
namespace {

std::string read_part(const Setting& part) {
  if (part.is_string()) return part.as<std::string>();
  for (const char* medium : {"image", "image_url", "audio_url", "input_audio", "video", "video_url", "file"}) {
    if (part[medium]) part.reject(fmt::format("is {} input, but only text is supported", medium));
  }
  const std::string type = part["type"].keyword(part["text"] ? "text" : "unknown");
  if (type == "refusal" || type == "thinking") return (part[type] | part["text"]).as<std::string>();
  if (type != "text" && type != "input_text" && type != "output_text") {
    part.reject(fmt::format("is {:.40} input, but only text is supported", type));
  }
  return part["text"].as<std::string>();
}

// Parts are joined as vLLM joins them for a template that takes text.
std::string read_content(const Setting& content) {
  if (!content.is_array()) return content.value_or<std::string>("");
  std::vector<std::string> texts;
  for (const Setting& part : content.items()) {
    if (std::string text = read_part(part); !text.empty()) texts.push_back(std::move(text));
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

Json read_call(std::string id, const Setting& given) {
  const Setting arguments = given["arguments"];
  Json function = {{"name", given["name"].as<std::string>()}, {"arguments", Json::object()}};
  if (arguments.is_string()) {
    if (const auto text = arguments.as<std::string>(); !text.empty()) function["arguments"] = as_structure(text);
  } else if (arguments) {
    function["arguments"] = arguments.json();
  }
  return {{"id", std::move(id)}, {"type", "function"}, {"function", std::move(function)}};
}

Json read_message(const Setting& given) {
  if (given["audio"]) given["audio"].reject("is not supported: only text is");
  Json message = Json::object();
  // Other keys, such as a name, are the template's to show or not.
  for (const auto& [key, value] : given.entries()) {
    if (key != "tool_calls" && key != "function_call") message[key] = key == "content" ? Json() : value.json();
  }
  message["role"] = given["role"].as<std::string>();
  std::string content = read_content(given["content"]);
  if (const std::string refusal = given["refusal"].value_or<std::string>(""); !refusal.empty()) {
    content += content.empty() ? refusal : "\n" + refusal;
  }
  message["content"] = std::move(content);
  for (const Setting& call : given["tool_calls"].items()) {
    require_keyword(call["type"], "function");
    message["tool_calls"].push_back(read_call(call["id"].value_or<std::string>(""), call["function"]));
  }
  return message;
}

}  // namespace

Json read_messages(const Setting& list) {
  const std::vector<Setting> items = list.items();
  if (!list.is_array() || items.empty()) list.reject("must be a list of one or more messages");
  Json messages = Json::array();
  // OpenAI's older function_call, and the message of the role "function" that answers it, become a tool's.
  std::string older_call_id;
  for (const Setting& given : items) {
    Json& message = messages.emplace_back(read_message(given));
    if (!older_call_id.empty() && message["role"] == "function") {
      message["role"] = "tool";
      message["tool_call_id"] = older_call_id;
    }
    const Setting older_call = given["function_call"];
    older_call_id = older_call ? fmt::format("call{:05}", messages.size()) : "";
    if (older_call) message["tool_calls"].push_back(read_call(older_call_id, older_call));
  }
  return messages;
}

// The template quotes results. It takes the text before a call for reasoning, and refuses a call that has both.
void suit_harmony(Json& messages) {
  for (Json& message : messages) {
    const std::string content = message["content"];
    if (message["role"] == "tool") message["content"] = as_structure(content);
    if (message["role"] != "assistant" || !message.contains("tool_calls") || content.empty()) continue;
    std::string reasoning;
    for (const char* key : {"reasoning", "thinking", "reasoning_content"}) {
      if (message.contains(key) && message[key].is_string()) reasoning = message[key].get<std::string>() + "\n";
      message.erase(key);
    }
    message["thinking"] = reasoning + content;
    message["content"] = "";
  }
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

Json read_documents(const Setting& list) {
  if (list && !list.is_array()) list.reject("must be a list of objects");
  Json documents = Json::array();
  for (const Setting& document : list.items()) {
    if (!document.is_object()) document.reject("must be an object");
    documents.push_back(document.json());
  }
  return documents;
}

}  // namespace nybble
