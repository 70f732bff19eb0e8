#include "text/template/harmony_prompt.h"

#include <map>

#include "base/error.h"
#include "base/json_value.h"
#include "text/template/harmony_tools.h"
#include "text/template/history.h"
#include "text/template/rewrites.h"

namespace nybble {
namespace {

constexpr std::string_view kEndOfMessage = "<|end|>";

Prompt harmony_system_message(const ChatTemplate& chat_template, const Json& request, bool has_tools) {
  Json variables = {{"messages", Json::array({{{"role", "user"}, {"content", ""}}})}};
  for (const auto& [key, value] : request.items()) {
    if (key != "messages" && key != "tools") variables[key] = value;
  }
  if (has_tools) variables["tools"] = Json::array({{{"function", {{"name", "f"}, {"description", ""}}}}});
  Prompt prompt = chat_template.render(variables);
  for (size_t index = 0; index < prompt.size(); ++index) {
    const size_t end =
        prompt[index].author == Author::kTemplate ? prompt[index].text.find(kEndOfMessage) : std::string::npos;
    if (end == std::string::npos) continue;
    prompt[index].text.resize(end + kEndOfMessage.size());
    prompt.resize(index + 1);
    return prompt;
  }
  fail("the chat template writes no system message");
}

bool is_final_answer(const Json& message) {
  return message["role"] == "assistant" && count_calls(message) == 0 && !text_in(message, "content").empty();
}

class HarmonyWriter {
 public:
  HarmonyWriter(Prompt start, const TrackedValues& tracked) : prompt_(std::move(start)), tracked_(tracked) {}

  Prompt write(const Json& messages, const Json* tools, bool opens_reply) && {
    const bool is_instructed = is_instruction(messages.front());
    write_instructions(is_instructed ? &messages.front() : nullptr, tools);
    // Reasoning is dropped once it has led to an answer, but for an answer that ends the text.
    size_t first_with_reasoning = 0;
    for (size_t index = 0; index + (opens_reply ? 0 : 1) < messages.size(); ++index) {
      if (is_final_answer(messages[index])) first_with_reasoning = index + 1;
    }
    for (size_t index = is_instructed ? 1 : 0; index < messages.size(); ++index) {
      const Json& message = messages[index];
      if (is_instruction(message)) write_instructions(&message, nullptr);
      if (message["role"] == "user") write_message("<|start|>user", message, kEndOfMessage);
      if (message["role"] == "tool") write_result(message);
      if (message["role"] != "assistant") continue;
      if (index >= first_with_reasoning) write_reasoning(message);
      write_reply(message, !opens_reply && index + 1 == messages.size());
    }
    if (opens_reply) add_markup("<|start|>assistant");
    return std::move(prompt_);
  }

 private:
  void add_markup(std::string_view text) { prompt_.push_back({std::string(text), Author::kTemplate}); }

  void add_text(std::string_view text, const Json& part) {
    const auto source = tracked_.find(&part);
    if (!text.empty())
      prompt_.push_back({std::string(text), Author::kUser, source == tracked_.end() ? 0 : source->second});
  }

  void write_message(std::string_view header, const Json& message, std::string_view end) {
    add_markup(fmt::format("{}<|message|>", header));
    add_text(text_in(message, "content"), message["content"]);
    add_markup(end);
  }

  void write_instructions(const Json* message, const Json* tools) {
    const bool has_text = message != nullptr && !text_in(*message, "content").empty();
    if (!has_text && tools == nullptr) return;
    add_markup("<|start|>developer<|message|>");
    if (has_text) {
      add_markup("# Instructions\n\n");
      add_text(text_in(*message, "content"), (*message)["content"]);
      if (tools != nullptr) add_markup("\n\n");
    }
    if (tools != nullptr) {
      add_markup("# Tools\n\n## functions\n\nnamespace functions {\n\n");
      for (const Json& tool : *tools) {
        const Json& function = tool.contains("function") ? tool["function"] : tool;
        add_text(harmony_declaration(function), function);
      }
      add_markup("} // namespace functions");
    }
    add_markup(kEndOfMessage);
  }

  void write_reasoning(const Json& message) {
    for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
      if (text_in(message, key).empty()) continue;
      add_markup("<|start|>assistant<|channel|>analysis<|message|>");
      add_text(text_in(message, key), message);
      return add_markup(kEndOfMessage);
    }
  }

  void write_reply(const Json& message, bool ends_text) {
    if (is_final_answer(message))
      return write_message("<|start|>assistant<|channel|>final", message, ends_text ? "<|return|>" : kEndOfMessage);
    if (!text_in(message, "content").empty())
      write_message("<|start|>assistant<|channel|>commentary", message, kEndOfMessage);
    for (size_t index = 0; index < count_calls(message); ++index) {
      const Json& call = message["tool_calls"][index];
      const Json& function = call.contains("function") ? call["function"] : call;
      const auto arguments = function.find("arguments");
      const bool is_value = arguments != function.end() && !arguments->is_string() && !arguments->is_null();
      const std::string text = is_value ? arguments->dump() : std::string(text_in(function, "arguments"));
      function_names_[text_in(call, "id")] = text_in(function, "name");
      add_markup("<|start|>assistant to=functions.");
      add_text(text_in(function, "name"), function);
      add_markup("<|channel|>commentary json<|message|>");
      add_text(text.empty() ? "{}" : text, function);
      add_markup("<|call|>");
    }
  }

  void write_result(const Json& message) {
    const auto called = function_names_.find(text_in(message, "tool_call_id"));
    add_markup("<|start|>functions.");
    add_text(called != function_names_.end() ? called->second : text_in(message, "name"), message);
    write_message(" to=assistant<|channel|>commentary", message, kEndOfMessage);
  }

  Prompt prompt_;
  const TrackedValues& tracked_;
  std::map<std::string_view, std::string_view> function_names_;  // by the id of a call
};

}  // namespace

Prompt render_harmony(const ChatTemplate& chat_template, const Json& request, const TrackedValues& tracked) {
  const bool has_tools = request.contains("tools") && request["tools"].is_array() && !request["tools"].empty();
  const bool opens_reply = !request.contains("add_generation_prompt") || request["add_generation_prompt"] != false;
  return HarmonyWriter(harmony_system_message(chat_template, request, has_tools), tracked)
      .write(request["messages"], has_tools ? &request["tools"] : nullptr, opens_reply);
}

}  // namespace nybble
