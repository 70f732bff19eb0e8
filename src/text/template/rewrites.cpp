#include "text/template/rewrites.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "base/json_value.h"
#include "text/template/history.h"

namespace nybble {
namespace {

bool has_content(const Json& message) {
  const auto content = message.find("content");
  return content == message.end() || !content->is_string() || !content->get_ref<const std::string&>().empty();
}

Json text_message(const char* role, std::string_view text) { return {{"role", role}, {"content", text}}; }

// Of a message whose content is text.
void add_paragraph(Json& message, std::string_view text) {
  auto& content = message["content"].get_ref<std::string&>();
  content.append(content.empty() || text.empty() ? "" : "\n\n").append(text);
}

bool is_text_from(const Json& message, const char* role) {
  return message["role"] == role && message["content"].is_string() && count_calls(message) == 0;
}

bool replace_messages(Json& request, Json messages) {
  request["messages"].swap(messages);
  return messages != request["messages"];
}

bool is_reply(const Json& message) { return message["role"] == "assistant"; }

// Moving its text would lose another message's own tools, or a content that is no text.
bool is_plain_instruction(const Json& message) {
  return is_instruction(message) && message["content"].is_string() && count_calls(message) == 0 &&
         !message.contains("tools");
}

bool embed(Json& request, bool from_start) {
  Json embedded = Json::array();
  bool has_begun = from_start;
  bool awaits_user = false;  // the last message so far is an instruction in the user's name
  for (const Json& message : request["messages"]) {
    has_begun = has_begun || is_reply(message);
    if (has_begun && is_plain_instruction(message)) {
      if (embedded.empty() || !(is_text_from(embedded.back(), "user") || is_text_from(embedded.back(), "tool"))) {
        embedded.push_back(text_message("user", ""));
        awaits_user = true;
      }
    } else if (!std::exchange(awaits_user, false) || !is_text_from(message, "user")) {
      embedded.push_back(message);
      continue;
    }
    add_paragraph(embedded.back(), text_in(message, "content"));
  }
  return replace_messages(request, std::move(embedded));
}

// Moves the message at `next` and its results to `separated`, and returns the index that follows them.
size_t separate_turn(Json& messages, size_t next, Json& separated) {
  Json turn = std::move(messages[next++]);
  Json calls = std::move(turn["tool_calls"]);
  for (Json& call : calls) {
    turn["tool_calls"].push_back(std::move(call));
    separated.push_back(std::exchange(turn, text_message("assistant", "")));
    if (next < messages.size() && messages[next]["role"] == "tool") separated.push_back(std::move(messages[next++]));
  }
  return next;
}

Json simple_parameter(const Json& schema) {
  static const Json kTypes = {"string", "number", "integer", "boolean", "array", "object"};
  const std::string_view type = text_in(schema, "type");
  return {{"type", std::ranges::count(kTypes, Json(type)) > 0 ? type : "string"},
          {"description", text_in(schema, "description")}};
}

void simplify_function(Json& function) {
  const Json schema = function.contains("parameters") ? std::move(function["parameters"]) : Json();
  Json simple = {{"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}};
  if (schema.contains("properties") && schema["properties"].is_object()) {
    for (const auto& [name, inner] : schema["properties"].items()) simple["properties"][name] = simple_parameter(inner);
  }
  if (schema.contains("required") && schema["required"].is_array()) {
    for (const Json& name : schema["required"]) {
      if (name.is_string()) simple["required"].push_back(name);
    }
  }
  std::string description(text_in(function, "description"));
  if (!schema.empty()) description.append("\nThe parameters follow this JSON Schema: ").append(schema.dump());
  function["description"] = std::move(description);
  function["parameters"] = std::move(simple);
}

}  // namespace

bool is_instruction(const Json& message) { return message["role"] == "system" || message["role"] == "developer"; }

bool join_instructions(Json& request) {
  auto& messages = request["messages"].get_ref<Json::array_t&>();
  const auto end = std::ranges::find_if(messages, is_reply);
  const auto count = std::count_if(messages.begin(), end, is_plain_instruction);
  if (count == 0 || (count == 1 && messages.front()["role"] == "system")) return false;
  Json joined = text_message("system", "");
  for (const Json& message : std::span(messages.begin(), end)) {
    if (is_plain_instruction(message)) add_paragraph(joined, text_in(message, "content"));
  }
  messages.erase(std::remove_if(messages.begin(), end, is_plain_instruction), end);
  messages.insert(messages.begin(), std::move(joined));
  return true;
}

bool embed_later_instructions(Json& request) { return embed(request, false); }

bool embed_instructions(Json& request) { return embed(request, true); }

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

bool drop_text_beside_calls(Json& request) {
  bool has_changed = false;
  for (Json& message : request["messages"]) {
    if (count_calls(message) == 0 || !has_content(message)) continue;
    message["content"] = "";
    has_changed = true;
  }
  return has_changed;
}

bool shorten_call_ids(Json& request) {
  Json messages = request["messages"];
  for (Json& message : messages) {
    if (message["role"] == "tool") message["tool_call_id"] = "unclaimed";
  }
  rename_calls(messages, [](std::string_view, size_t in_all, size_t) { return fmt::format("c{:08}", in_all); });
  return replace_messages(request, std::move(messages));
}

bool quote_unclaimed_results(Json& request) {
  bool has_changed = false;
  size_t open_calls = 0;
  for (Json& message : request["messages"]) {
    if (message["role"] != "tool") {
      open_calls = count_calls(message);
    } else if (open_calls > 0) {
      --open_calls;
    } else if (message["content"].is_string()) {
      message = text_message("user", fmt::format("A tool's result: {}", text_in(message, "content")));
      has_changed = true;
    }
  }
  return has_changed;
}

bool alternate_turns(Json& request) {
  Json turns = Json::array();
  bool user_spoke_last = false;  // calls and results do not count
  for (const Json& message : request["messages"]) {
    const bool is_user = message["role"] == "user";
    if (is_text_from(message, "assistant") && !has_content(message)) continue;
    if (!is_user && message["role"] != "assistant") {
      turns.push_back(message);
      continue;
    }
    if (!turns.empty() && is_text_from(turns.back(), is_user ? "user" : "assistant") &&
        message["content"].is_string()) {
      add_paragraph(turns.back(), text_in(message, "content"));
      if (count_calls(message) > 0) turns.back()["tool_calls"] = message["tool_calls"];
    } else {
      if (is_user == user_spoke_last) turns.push_back(text_message(is_user ? "assistant" : "user", "..."));
      turns.push_back(message);
    }
    user_spoke_last = is_user || count_calls(message) > 0;
  }
  return !turns.empty() && replace_messages(request, std::move(turns));
}

bool open_with_user_turn(Json& request) {
  Json& messages = request["messages"];
  // Qwen's templates take such a message for a result.
  const auto is_question = [](const Json& message) {
    return message["role"] == "user" && text_in(message, "content").find("<tool_response>") == std::string_view::npos;
  };
  if (std::ranges::any_of(messages, is_question)) return false;
  messages.insert(std::ranges::find_if_not(messages, is_instruction), text_message("user", "..."));
  return true;
}

bool simplify_tools(Json& request) {
  if (!request.contains("tools") || !request["tools"].is_array() || request["tools"].empty()) return false;
  for (Json& tool : request["tools"]) {
    if (tool.contains("function") && tool["function"].is_object()) simplify_function(tool["function"]);
  }
  return true;
}

bool spell_arguments(Json& request) {
  bool has_calls = false;
  for_each_call(request["messages"], [&](Json& function) {
    function["arguments"] = function["arguments"].dump();
    has_calls = true;
  });
  return has_calls;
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
