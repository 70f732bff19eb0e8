// POST /v1/messages and /v1/messages/count_tokens, of Anthropic's Messages API. message_writer.cpp has the replies.

#include <limits>

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/message_writer.h"
#include "server/protocols/protocols.h"
#include "server/protocols/request_fields.h"

namespace nybble::server {
namespace {

void add_line(std::string& text, const std::string& more) {
  if (!text.empty() && !more.empty()) text += '\n';
  text += more;
}

// A content may be one text in place of a list of blocks.
std::vector<Setting> blocks_of(const Setting& content) {
  if (content && !content.is_string() && !content.is_array()) content.reject("must be a text or a list of blocks");
  return content.items();
}

std::string block_type(const Setting& block) { return block.is_string() ? "text" : block["type"].as<std::string>(); }

std::string block_text(const Setting& block) {
  if (const std::string type = block_type(block); type != "text")
    block.reject(fmt::format("is a block of the type '{:.40}', which is not supported here", type));
  return (block.is_string() ? block : block["text"]).as<std::string>();
}

// A block of text, or a picture.
void add_block(const Setting& block, Attachments& attachments, std::string& text) {
  if (block_type(block) != "image") return attachments.add_text(block_text(block), text);
  const Setting source = block["source"];
  const bool is_inline = is_one_of(source["type"], {"base64"}, {"url"});
  attachments.add(Modality::kImage, block, source[is_inline ? "data" : "url"], is_inline, text);
}

std::string read_system(const Setting& system) {
  std::string text;
  for (const Setting& block : blocks_of(system)) {
    // Claude Code's first block differs in each conversation, and would keep them all from sharing cached pages.
    const std::string own = block_text(block);
    if (!system.is_array() || !own.starts_with("x-anthropic-billing-header:")) add_line(text, own);
  }
  return text;
}

Message read_tool_result(const Setting& result, Attachments& attachments) {
  Message message{.role = "tool", .call_id = result["tool_use_id"].as<std::string>()};
  for (const Setting& block : blocks_of(result["content"])) {
    // A tool that the client has just loaded. Its definition comes among the request's tools.
    if (block_type(block) == "tool_reference") {
      add_line(message.text, block["tool_name"].as<std::string>());
    } else {
      add_block(block, attachments, message.text);
    }
  }
  // Templates have no place for the flag.
  if (result["is_error"].value_or(false)) message.text.insert(0, "Error: ");
  return message;
}

// Neighbours of one role are one turn in this API, and many templates demand that turns alternate.
Message& turn_of(const std::string& role, std::vector<Message>& messages) {
  return !messages.empty() && messages.back().role == role ? messages.back() : messages.emplace_back(Message{role});
}

void add_turn(const Setting& turn, std::vector<Message>& messages, Attachments& attachments) {
  const auto role = turn["role"].as<std::string>();
  if (role != "user" && role != "assistant" && role != "system")
    turn["role"].reject("must be user, assistant or system");
  if (!turn["content"]) turn["content"].reject("is missing");
  const std::vector<Setting> blocks = blocks_of(turn["content"]);
  if (blocks.empty()) turn_of(role, messages);
  for (const Setting& block : blocks) {
    const std::string type = block_type(block);
    if (role == "user" && type == "tool_result") {
      messages.push_back(read_tool_result(block, attachments));
    } else if (role == "assistant" && type == "tool_use") {
      PastCall call{block["id"].as<std::string>(), block["name"].as<std::string>()};
      call.arguments = block["input"].json();
      turn_of(role, messages).calls.push_back(std::move(call));
    } else if (role == "assistant" && type == "thinking") {
      std::optional<std::string>& reasoning = turn_of(role, messages).reasoning;
      add_line(reasoning ? *reasoning : reasoning.emplace(), block["thinking"].as<std::string>());
    } else if (role != "assistant" || type != "redacted_thinking") {  // which only the model that wrote it can read
      add_block(block, attachments, turn_of(role, messages).text);
    }
  }
}

Tool read_client_tool(const Setting& given) {
  if (given["type"].keyword("custom") != "custom")
    given["type"].reject("is one of Anthropic's own tools, but only those with an input_schema are supported");
  if (!given["input_schema"].is_object()) given["input_schema"].reject("must be an object");
  Tool tool{given["name"].as<std::string>()};
  tool.definition["description"] = given["description"].value_or<std::string>("");
  tool.definition["parameters"] = given["input_schema"].json();
  if (given["strict"].value_or(false)) tool.definition["strict"] = true;
  if (given["input_examples"]) tool.definition["input_examples"] = given["input_examples"].json();
  return tool;
}

ToolChoice read_tool_use(const Setting& choice, const std::vector<Tool>& tools) {
  using enum ToolChoice::Mode;
  if (!choice) return {};
  const std::string type = choice["type"].keyword();
  ToolChoice read{type == "none" ? kNone : kAuto};
  if (type == "tool") {
    read = read_tool_choice(choice, choice["name"], tools);
  } else if (type == "any") {
    if (tools.empty()) choice.reject("needs tools");
    read.mode = kRequired;
  } else if (type != "auto" && type != "none") {
    choice["type"].reject("must be auto, any, tool or none");
  }
  read.allows_several = !choice["disable_parallel_tool_use"].value_or(false);
  return read;
}

// `adaptive` leaves the choice to the template.
void apply_thinking(const Setting& thinking, Conversation& conversation) {
  if (!thinking || !is_one_of(thinking["type"], {"enabled", "disabled"}, {"adaptive"})) return;
  if (thinking["type"].keyword() == "disabled") {
    conversation.effort = ReasoningEffort::kNone;
  } else {
    conversation.variables.update({{"enable_thinking", true}, {"thinking", true}});
  }
}

Conversation read_turns(const ServedModel& model, const Setting& body) {
  refuse_fields(body, {"container", "mcp_servers"});
  const Setting turns = body["messages"];
  if (!turns.is_array() || turns.items().empty()) turns.reject("must be a list of one or more messages");
  Conversation conversation{.effort = read_reasoning_effort(body["output_config"]["effort"])};
  std::vector<Message>& messages = conversation.messages;
  if (std::string system = read_system(body["system"]); !system.empty())
    messages.push_back({"system", std::move(system)});
  for (const Setting& turn : turns.items()) add_turn(turn, messages, conversation.attachments);
  if (messages.empty()) turns.reject("holds nothing that the model can read");
  // A last turn of the assistant's is the start of the reply.
  conversation.continues = messages.back().role == "assistant" && messages.back().calls.empty();
  apply_thinking(body["thinking"], conversation);
  read_template_fields(model, body, conversation);
  if (const Setting tools = body["chat_template_kwargs"]["tools"]) tools.reject("is not supported here; send tools");
  for (const Setting& tool : body["tools"].items()) conversation.tools.push_back(read_client_tool(tool));
  conversation.tool_choice = read_tool_use(body["tool_choice"], conversation.tools);
  return conversation;
}

}  // namespace

Job read_anthropic_message(const ServedModel& model, const Setting& body) {
  const Setting format = body["output_config"]["format"] | body["output_format"];
  GenerationRequest request = read_shared_fields(model, body, {format, format["schema"]});
  request.input = read_turns(model, body);
  require_logprobs_for_listed_tokens(body, request.reporting);
  Stopping& stopping = request.stopping;
  stopping.max_tokens = read_size(body["max_tokens"], 0, std::numeric_limits<int>::max());
  // The field is required, and agents give what Anthropic's own models allow, whatever the context.
  stopping.may_end_early = true;
  if (body["stop_sequences"]) stopping.strings = read_stops(body["stop_sequences"]);
  // A model that never reasons keeps within any budget.
  if (const Setting budget = body["thinking"]["budget_tokens"]) {
    const std::optional<int> tokens = read_thinking_budget(budget);
    if (model.syntax.reasoning != ReasoningSyntax::kNone) stopping.max_reasoning_tokens = tokens;
  }
  auto writer = message_writer(request.reporting.streams);
  return make_job(model, std::move(request), std::move(writer));
}

Json count_message_tokens(const ServedModel& model, const Setting& body) {
  return {{"input_tokens", render_conversation(model, read_turns(model, body)).tokens.size()}};
}

}  // namespace nybble::server
