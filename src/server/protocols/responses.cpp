// POST /v1/responses. response_writer.cpp has the replies.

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
  InputReader(Conversation& conversation, ResponseTools& tools)
      : messages_(conversation.messages),
        attachments_(conversation.attachments),
        shown_tools_(conversation.tools),
        tools_(tools) {}

  void add(const Setting& item) {
    const std::string type = item["type"].keyword("message");
    if (type == "message") {
      const auto role = item["role"].as<std::string>();
      (role == "assistant" ? assistant_turn(true) : messages_.emplace_back(Message{role})).text =
          read_content(item["content"], attachments_);
      has_spoken_ = true;
    } else if (type == "reasoning") {
      std::optional<std::string>& reasoning = assistant_turn(true).reasoning;
      if (reasoning) *reasoning += '\n';
      if (!reasoning) reasoning.emplace();
      for (const Setting& part : (item["content"] | item["summary"]).items())
        *reasoning += part["text"].as<std::string>();
    } else if (type == "function_call") {
      add_call(item, item["name"].as<std::string>(), item["arguments"].json());
    } else if (type == "custom_tool_call") {
      add_call(item, item["name"].as<std::string>(), {{"input", item["input"].as<std::string>()}});
    } else if (type == "tool_search_call") {
      add_call(item, kToolSearchName, item["arguments"].json());
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      add_result(item, read_content(item["output"], attachments_));
    } else if (type == "tool_search_output") {
      add_result(item, load_tools(item["tools"]));
    } else if (type == "additional_tools") {
      tools_.add(item["tools"], shown_tools_);
    } else {
      item["type"].reject("must be message, reasoning, additional_tools, or a call or an output of a client's tool");
    }
  }

 private:
  void add_call(const Setting& item, const std::string& name, Json arguments) {
    PastCall call{item["call_id"].as<std::string>(), joined_name(item["namespace"].value_or<std::string>(""), name)};
    call.arguments = std::move(arguments);
    assistant_turn(false).calls.push_back(std::move(call));
    has_spoken_ = true;
  }

  void add_result(const Setting& item, std::string text) {
    messages_.push_back({.role = "tool", .text = std::move(text), .call_id = item["call_id"].as<std::string>()});
  }

  // The tools that a search found join the others, and its result is the names of those that are new.
  std::string load_tools(const Setting& found) {
    const size_t known = shown_tools_.size();
    tools_.add(found, shown_tools_);
    Json names = Json::array();
    for (const Tool& tool : std::span(shown_tools_).subspan(known)) names.push_back(tool.name);
    return to_text({{"new_tools", std::move(names)}});
  }

  Message& assistant_turn(bool adds_text) {
    if (!messages_.empty() && messages_.back().role == "assistant" && !(adds_text && has_spoken_))
      return messages_.back();
    has_spoken_ = false;
    return messages_.emplace_back(Message{"assistant"});
  }

  std::vector<Message>& messages_;
  Attachments& attachments_;
  std::vector<Tool>& shown_tools_;
  ResponseTools& tools_;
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

void refuse_other_state(const Setting& body) {
  if (!body["previous_input_messages"].json().empty()) {
    body["previous_input_messages"].reject("is not supported; send the whole conversation as input");
  }
  for (const char* name : {"conversation", "prompt", "background"}) {
    if (body[name] && body[name].json() != false)
      body[name].reject("is not supported; send the whole input, or previous_response_id");
  }
  refuse_fields(body, {"enable_response_messages"});
}

std::vector<Setting> input_items(const Setting& input) {
  if (input.is_string()) return {Setting({{"role", "user"}, {"content", input.json()}}, "the request")};
  if (!input.is_array() || input.items().empty()) input.reject("must be a text or a list of items");
  return input.items();
}

ToolChoice read_response_tool_choice(const Setting& choice, const std::vector<Tool>& shown,
                                     const ResponseTools& tools) {
  if (!choice.is_object()) return read_tool_choice(choice, {}, shown);
  if (choice["type"].keyword() == "allowed_tools")
    return read_allowed_tools(choice, shown, [&](const Setting& entry) { return tools.names_meant_by(entry); });
  ToolChoice named = choose_tools(choice, tools.names_meant_by(choice), shown);
  named.mode = named.allowed.size() == 1 ? ToolChoice::Mode::kNamed : ToolChoice::Mode::kRequired;
  if (named.allowed.empty()) choice.reject("names none of the tools");
  return named;
}

// As at OpenAI, an earlier request's instructions and tools do not carry over.
Conversation read_input(const ServedModel& model, const Setting& body, const std::vector<Setting>& items,
                        ResponseTools& tools) {
  Conversation conversation{.effort = read_reasoning_effort(body["reasoning"]["effort"]),
                            .continues = ends_unfinished(body["input"])};
  if (body["instructions"]) conversation.messages.push_back({"system", body["instructions"].as<std::string>()});
  tools.add(body["tools"], conversation.tools);
  InputReader reader(conversation, tools);
  for (const Setting& item : items) reader.add(item);
  if (conversation.messages.empty()) body["input"].reject("holds no message");
  read_template_fields(model, body, conversation);
  if (const Setting other = body["chat_template_kwargs"]["tools"]) other.reject("is not supported here; send tools");
  const Setting choice = body["tool_choice"];
  conversation.tool_choice = read_response_tool_choice(choice, conversation.tools, tools);
  conversation.tool_choice.allows_several = body["parallel_tool_calls"].value_or(true);
  return conversation;
}

// The other things that `include` can name belong to built-in tools, listed inputs and hidden reasoning, and there are
// none.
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

Job read_response(const ServedModel& model, const Setting& body, const std::shared_ptr<ResponseStore>& store) {
  refuse_other_state(body);
  const Setting format = body["text"]["format"];
  GenerationRequest request = read_shared_fields(
      model, body, {format, format["type"].keyword() == "json_schema" ? format["schema"] : Setting()});

  ResponseContext context;
  MemoryClaim reading(model.request_memory);
  std::vector<Setting> items;
  if (const auto previous = body["previous_response_id"].value_or<std::string>(""); !previous.empty()) {
    context.history = store->find(previous).items;
    reading.resize(kMemoryPerBodyByte * context.history.size(), "reading the previous response");
    items = Setting::parse(context.history.text().str(), "the previous response").items();
  }
  // An id is all that guards a stored response, so one that the client chose is not kept.
  if (body["store"].value_or(true) && store->is_on() && request.id.empty()) context.store = store;
  for (Setting& item : input_items(body["input"])) {
    if (context.store) context.history.add(to_text(item.json()));
    items.push_back(std::move(item));
  }
  request.input = read_input(model, body, items, context.tools);

  const Setting limit = body["max_output_tokens"];
  request.stopping.max_tokens = limit ? read_size(limit) : body["max_tokens"].optional<int>();
  if (body["truncation"] && is_one_of(body["truncation"], {"auto"}, {"disabled"}))
    request.truncation.fits_context = true;
  Reporting& reporting = request.reporting;
  const int likeliest = read_logprobs(model, body["top_logprobs"]).value_or(0);
  if (includes_logprobs(body) || likeliest > 0) reporting.logprobs = likeliest;
  require_logprobs_for_listed_tokens(body, reporting);
  reporting.repeats_logprobs = true;
  context.has_logprobs = reporting.logprobs.has_value();
  context.echo = echo_of_request(model, body, context.store != nullptr);
  reporting.echoed_bytes = context.history.size();
  for (const auto& [name, text] : context.echo) reporting.echoed_bytes += text.size();
  return make_job(model, std::move(request), response_writer(model, body, std::move(context)));
}

}  // namespace nybble::server
