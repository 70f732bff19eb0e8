#pragma once

// A chat in no protocol's words, and the prompt that the model's template makes of it. Protocols fill one in;
// make_job() and /tokenize render it. What is free-form, such as a tool's schema, stays JSON.

#include <set>

#include "base/json_value.h"
#include "serving/prompt_input.h"

namespace nybble {

// One that the assistant made in an earlier turn.
struct PastCall {
  std::string id;
  std::string name;
  Json arguments;  // a value, or the text that the model wrote; null for none
};

struct Message {
  std::string role;
  std::string text;
  std::optional<std::string> reasoning;
  std::vector<PastCall> calls;
  std::optional<std::string> call_id;  // that a tool's result answers
  Json other_keys = Json::object();    // such as a name, which are the template's to show or not
};

struct Tool {
  std::string name;
  Json definition;  // an object with its description, its parameters' schema, and whatever else the client sent
};

struct ToolChoice {
  enum class Mode { kAuto, kNone, kRequired, kNamed };

  Mode mode = Mode::kAuto;   // the last two need tools
  std::set<size_t> allowed;  // the places of the tools that may be called, if not all; for kNamed, of that one
  bool allows_several = true;
};

enum class ReasoningEffort { kNone, kMinimal, kLow, kMedium, kHigh, kExtraHigh, kMax };
// As templates spell them, in that order.
inline const std::vector<std::string> kReasoningEfforts = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

struct Conversation {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  ToolChoice tool_choice;
  std::vector<Json> documents;
  std::optional<ReasoningEffort> effort;
  Json variables = Json::object();  // for the template, over the server's defaults
  bool opens_reply = true;          // the prompt ends with the markup that begins the assistant's turn
  bool continues = false;           // or else the reply may go on with the last message
  bool adds_special_tokens = false;
  const ChatTemplate* chat_template = nullptr;  // in place of the model's
  Attachments attachments;                      // whose marks stand in the texts of the messages

  bool may_call() const { return !tools.empty() && tool_choice.mode != ToolChoice::Mode::kNone; }
  bool must_call() const { return may_call() && tool_choice.mode != ToolChoice::Mode::kAuto; }
  // Those that the reply may call, as templates, parsers and grammars take them; null if none.
  std::shared_ptr<const Json> callable_tools() const;
  size_t count_past_calls() const;
};

// Fails if the template leaves any part of it out.
PromptInput render_conversation(const ServedModel& model, Conversation conversation);

// Fails unless `variables` is absent, or an object with no reserved name among its keys.
void require_template_variables(const Setting& variables);

}  // namespace nybble
