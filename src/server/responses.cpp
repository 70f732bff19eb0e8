// POST /v1/responses, with no state. The request is put into the words of a chat completion.

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "server/protocols.h"
#include "server/response_writer.h"
#include "serving/conversation.h"

namespace nybble::server {
namespace {

// The items of one turn of the assistant become one message.
Json& assistant_turn(Json& messages, bool adds_text) {
  const bool goes_on = !messages.empty() && messages.back()["role"] == "assistant" &&
                       !(adds_text && (messages.back().contains("content") || messages.back().contains("tool_calls")));
  return goes_on ? messages.back() : messages.emplace_back(Json{{"role", "assistant"}});
}

void add_item(const Setting& item, Json& messages) {
  const std::string type = item["type"].keyword("message");
  if (type == "message") {
    const std::string role = item["role"].as<std::string>();
    (role == "assistant" ? assistant_turn(messages, true) : messages.emplace_back(Json{{"role", role}}))["content"] =
        item["content"].json();
  } else if (type == "reasoning") {
    std::string text;
    for (const Setting& part : (item["content"] | item["summary"]).items()) text += part["text"].as<std::string>();
    Json& reasoning = assistant_turn(messages, true)["reasoning"];
    if (reasoning.is_null()) {
      reasoning = std::move(text);
    } else {
      reasoning.get_ref<std::string&>() += "\n" + text;
    }
  } else if (type == "function_call") {
    assistant_turn(messages, false)["tool_calls"].push_back(
        {{"id", item["call_id"].as<std::string>()},
         {"function", {{"name", item["name"].as<std::string>()}, {"arguments", item["arguments"].json()}}}});
  } else if (type == "function_call_output") {
    messages.push_back(
        {{"role", "tool"}, {"tool_call_id", item["call_id"].as<std::string>()}, {"content", item["output"].json()}});
  } else {
    item["type"].reject("must be message, reasoning, function_call or function_call_output");
  }
}

// As in vLLM, the reply goes on with a last message that is marked as unfinished.
bool ends_unfinished(const Setting& input) {
  if (!input.is_array()) return false;
  const Setting last = input.items().back();
  const std::string status = last["status"].keyword();
  if (status != "in_progress" && status != "incomplete") return false;
  const std::string type = last["type"].keyword("message");
  if (type == "reasoning") last.reject("is unfinished reasoning, but only a message can be continued");
  return type == "message";
}

Json as_chat(const Setting& body) {
  if (!body["previous_input_messages"].json().empty()) {
    body["previous_input_messages"].reject("is not supported; send the whole conversation as input");
  }
  for (const char* name : {"previous_response_id", "conversation", "prompt", "background"}) {
    if (body[name] && body[name].json() != false)
      body[name].reject("is not supported, since no response is stored; send the whole input");
  }
  refuse_fields(body, {"enable_response_messages"});
  if (!body["input"].is_string() && (!body["input"].is_array() || body["input"].items().empty()))
    body["input"].reject("must be a text or a list of items");
  Json messages = Json::array();
  if (body["instructions"])
    messages.push_back({{"role", "system"}, {"content", body["instructions"].as<std::string>()}});
  if (body["input"].is_string()) messages.push_back({{"role", "user"}, {"content", body["input"].json()}});
  for (const Setting& item : body["input"].is_array() ? body["input"].items() : std::vector<Setting>{})
    add_item(item, messages);

  Json chat = body.json();
  chat["messages"] = std::move(messages);
  if (ends_unfinished(body["input"])) chat["continue_final_message"] = true;
  chat["n"] = 1;
  chat["max_completion_tokens"] = body["max_output_tokens"] ? Json(read_size(body["max_output_tokens"])) : Json();
  chat["reasoning_effort"] = body["reasoning"]["effort"].json();
  chat["verbosity"] = body["text"]["verbosity"].json();
  if (body["truncation"] && is_one_of(body["truncation"], {"auto"}, {"disabled"})) chat["truncate_prompt_tokens"] = -1;
  const Setting format = body["text"]["format"];
  chat["response_format"] = {{"type", format["type"].json()}, {"json_schema", format.json()}};
  chat["tools"] = Json::array();
  for (const Setting& tool : body["tools"].items()) {
    require_keyword(tool["type"], "function");
    Json function = tool.json();
    function.erase("type");
    chat["tools"].push_back({{"function", std::move(function)}});
  }
  if (body["tool_choice"].is_object())
    chat["tool_choice"] = {{"function", {{"name", body["tool_choice"]["name"].json()}}}};
  return chat;
}

// The other things that `include` can name belong to built-in tools, images and hidden reasoning, and there are none.
bool includes_logprobs(const Setting& body) {
  bool found = false;
  for (const Setting& name : body["include"].items()) {
    found |= is_one_of(name, {"message.output_text.logprobs"},
                       {"reasoning.encrypted_content", "message.input_image.image_url", "file_search_call.results",
                        "code_interpreter_call.outputs", "computer_call_output.output.image_url",
                        "web_search_call.results", "web_search_call.action.sources"});
  }
  return found;
}

}  // namespace

Job read_response(const ServedModel& model, const Setting& body) {
  const Setting chat(as_chat(body), "the request");
  JobSpec spec = read_conversation(model, chat);
  const int likeliest = read_logprobs(model, body["top_logprobs"]).value_or(0);
  if (includes_logprobs(body) || likeliest > 0) spec.logprobs = likeliest;
  spec.repeats_logprobs = true;
  JsonMembers echo = echo_of_request(model, body);
  for (const auto& [name, text] : echo) spec.echoed_bytes += text.size();
  auto writer = response_writer(model, body, std::move(echo), spec.logprobs.has_value());
  Job job = make_job(model, chat, std::move(spec));
  job.writer = std::move(writer);
  return job;
}

}  // namespace nybble::server
