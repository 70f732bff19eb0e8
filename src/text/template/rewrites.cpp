#include "text/template/rewrites.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

bool has_content(const Json& message) {
  const auto content = message.find("content");
  return content == message.end() || !content->is_string() || !content->get_ref<const std::string&>().empty();
}

size_t count_calls(const Json& message) {
  return message.contains("tool_calls") && message["tool_calls"].is_array() ? message["tool_calls"].size() : 0;
}

std::string id_in(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

// Moves the message at `next` and the results after it to `separated`, and returns the index that follows them.
size_t separate_turn(Json& messages, size_t next, Json& separated) {
  Json turn = std::move(messages[next++]);
  Json calls = std::move(turn["tool_calls"]);
  std::multimap<std::string, size_t> results;  // those of one id stay in order
  const size_t first_result = next;
  for (; next < messages.size() && messages[next]["role"] == "tool"; ++next) {
    results.emplace(id_in(messages[next], "tool_call_id"), next);
  }
  for (Json& call : calls) {
    const std::string id = id_in(call, "id");
    turn["tool_calls"].push_back(std::move(call));
    separated.push_back(std::exchange(turn, {{"role", "assistant"}, {"content", ""}}));
    if (const auto result = results.lower_bound(id); result != results.end() && result->first == id) {
      separated.push_back(std::exchange(messages[result->second], nullptr));
      results.erase(result);
    }
  }
  for (size_t other = first_result; other < next; ++other) {
    if (!messages[other].is_null()) separated.push_back(std::move(messages[other]));
  }
  return next;
}

}  // namespace

bool is_instruction(const Json& message) { return message["role"] == "system" || message["role"] == "developer"; }

bool join_instructions(Json& request) {
  Json& messages = request["messages"];
  const auto count = std::ranges::count_if(messages, is_instruction);
  if (count == 0 || (count == 1 && messages.front()["role"] == "system")) return false;
  // Joining would lose such a message's own tools, or a content that is no text.
  const auto is_more_than_text = [](const Json& message) {
    return is_instruction(message) &&
           (!message["content"].is_string() || count_calls(message) > 0 || message.contains("tools"));
  };
  if (std::ranges::any_of(messages, is_more_than_text)) return false;
  std::vector<std::string> texts;
  Json joined = Json::array({nullptr});
  for (Json& message : messages) {
    if (!is_instruction(message)) {
      joined.push_back(std::move(message));
    } else if (has_content(message)) {
      texts.push_back(message["content"].get<std::string>());
    }
  }
  joined.front() = {{"role", "system"}, {"content", join(texts, "\n\n")}};
  messages = std::move(joined);
  return true;
}

bool separate_calls(Json& request) {
  Json& messages = request["messages"];
  Json separated = Json::array();
  for (size_t next = 0; next < messages.size();) {
    if (messages[next]["role"] == "assistant" && count_calls(messages[next]) > 1) {
      next = separate_turn(messages, next, separated);
    } else {
      separated.push_back(std::move(messages[next++]));
    }
  }
  messages.swap(separated);
  return messages.size() != separated.size();
}

bool separate_text_from_calls(Json& request) {
  Json& messages = request["messages"];
  Json separated = Json::array();
  for (Json& message : messages) {
    if (message["role"] == "assistant" && count_calls(message) > 0 && has_content(message)) {
      separated.push_back({{"role", "assistant"}, {"content", std::exchange(message["content"], "")}});
    }
    separated.push_back(std::move(message));
  }
  messages.swap(separated);
  return messages.size() != separated.size();
}

bool wrap_content_in_parts(Json& request) {
  for (Json& message : request["messages"]) {
    Json& content = message["content"];
    if (!content.is_string()) continue;
    Json part = {{"type", "text"}, {"text", std::move(content)}};
    content = Json::array({std::move(part)});
  }
  return true;
}

bool list_tools_in_instructions(Json& request) {
  std::string list = "You can call these functions:";
  for (const Json& tool : request["tools"]) {
    list += '\n' + (tool.contains("function") ? tool["function"] : tool).dump();
  }
  Json& messages = request["messages"];
  if (is_instruction(messages.front()) && messages.front()["content"].is_string()) {
    messages.front()["content"].get_ref<std::string&>().insert(0, list + "\n\n");
  } else {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", list}});
  }
  return true;
}

}  // namespace nybble
