// POST /v1/responses, with no state. response_writer.cpp has the replies.

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/protocols.h"
#include "server/protocols/request_fields.h"
#include "server/protocols/response_writer.h"

namespace nybble::server {
namespace {

// The items of one turn of the assistant become one message.
class InputReader {
 public:
  explicit InputReader(std::vector<Message>& messages) : messages_(messages) {}

  void add(const Setting& item) {
    const std::string type = item["type"].keyword("message");
    if (type == "message") {
      const auto role = item["role"].as<std::string>();
      (role == "assistant" ? assistant_turn(true) : messages_.emplace_back(Message{role})).text =
          read_content(item["content"]);
      has_spoken_ = true;
    } else if (type == "reasoning") {
      std::optional<std::string>& reasoning = assistant_turn(true).reasoning;
      reasoning ? * reasoning += '\n' : reasoning.emplace();
      for (const Setting& part : (item["content"] | item["summary"]).items())
        *reasoning += part["text"].as<std::string>();
    } else if (type == "function_call") {
      assistant_turn(false).calls.push_back(read_call(item["call_id"].as<std::string>(), item));
      has_spoken_ = true;
    } else if (type == "function_call_output") {
      messages_.push_back(
          {.role = "tool", .text = read_content(item["output"]), .call_id = item["call_id"].as<std::string>()});
    } else {
      item["type"].reject("must be message, reasoning, function_call or function_call_output");
    }
  }

 private:
  Message& assistant_turn(bool adds_text) {
    if (!messages_.empty() && messages_.back().role == "assistant" && !(adds_text && has_spoken_))
      return messages_.back();
    has_spoken_ = false;
    return messages_.emplace_back(Message{"assistant"});
  }

  std::vector<Message>& messages_;
  bool has_spoken_ = false;  // the assistant's last turn has its text or a call, so more text begins another
};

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

void refuse_stored_state(const Setting& body) {
  if (!body["previous_input_messages"].json().empty()) {
    body["previous_input_messages"].reject("is not supported; send the whole conversation as input");
  }
  for (const char* name : {"previous_response_id", "conversation", "prompt", "background"}) {
    if (body[name] && body[name].json() != false)
      body[name].reject("is not supported, since no response is stored; send the whole input");
  }
  refuse_fields(body, {"enable_response_messages"});
}

Conversation read_input(const ServedModel& model, const Setting& body) {
  const Setting input = body["input"];
  if (!input.is_string() && (!input.is_array() || input.items().empty()))
    input.reject("must be a text or a list of items");
  Conversation conversation{.effort = read_reasoning_effort(body["reasoning"]["effort"]),
                            .continues = ends_unfinished(input)};
  if (body["instructions"]) conversation.messages.push_back({"system", body["instructions"].as<std::string>()});
  if (input.is_string()) {
    conversation.messages.push_back({"user", input.as<std::string>()});
  } else {
    InputReader reader(conversation.messages);
    for (const Setting& item : input.items()) reader.add(item);
  }
  read_template_fields(model, body, conversation);
  if (const Setting tools = body["chat_template_kwargs"]["tools"]) tools.reject("is not supported here; send tools");
  for (const Setting& tool : body["tools"].items()) {
    require_keyword(tool["type"], "function");
    conversation.tools.emplace_back(read_tool(tool)).definition.erase("type");
  }
  const Setting choice = body["tool_choice"];
  conversation.tool_choice =
      read_tool_choice(choice, choice.is_object() ? choice["name"] : Setting(), conversation.tools);
  conversation.tool_choice.allows_several = body["parallel_tool_calls"].value_or(true);
  return conversation;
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
  refuse_stored_state(body);
  refuse_verbosity(body["text"]["verbosity"]);
  const Setting format = body["text"]["format"];
  GenerationRequest request = read_shared_fields(
      model, body, {format["type"], format["type"].keyword() == "json_schema" ? format["schema"] : Setting()});
  request.input = read_input(model, body);
  const Setting limit = body["max_output_tokens"];
  request.stopping.max_tokens = limit ? read_size(limit) : body["max_tokens"].optional<int>();
  if (body["truncation"] && is_one_of(body["truncation"], {"auto"}, {"disabled"}))
    request.truncation.fits_context = true;
  Reporting& reporting = request.reporting;
  const int likeliest = read_logprobs(model, body["top_logprobs"]).value_or(0);
  if (includes_logprobs(body) || likeliest > 0) reporting.logprobs = likeliest;
  require_logprobs_for_listed_tokens(body, reporting);
  reporting.repeats_logprobs = true;
  JsonMembers echo = echo_of_request(model, body);
  for (const auto& [name, text] : echo) reporting.echoed_bytes += text.size();
  auto writer = response_writer(model, body, std::move(echo), reporting.logprobs.has_value());
  return make_job(model, std::move(request), std::move(writer));
}

}  // namespace nybble::server
