#pragma once

// Reads the fields of a chat request into a Conversation, for chat completions, /tokenize and Python's chat(). The
// Responses API shares the parts. Each function fails with the name of a field that is wrong or not supported.

#include "base/function_ref.h"
#include "serving/conversation.h"

namespace nybble::server {

// All that shapes the prompt of a chat completion.
Conversation read_conversation(const ServedModel& model, const Setting& body);

// vLLM's fields for the template: its variables, the documents, and how the prompt ends.
void read_template_fields(const ServedModel& model, const Setting& body, Conversation& conversation);

// A text, or a list of parts. A picture or a sound goes to `attachments`, and leaves its mark in the text.
std::string read_content(const Setting& content, Attachments& attachments);
// From an object with a name and arguments.
PastCall read_call(std::string id, const Setting& function);
// From an object with a name, a description and parameters.
Tool read_tool(const Setting& function);
// `name` is where `choice`, if it is an object, names its tool.
ToolChoice read_tool_choice(const Setting& choice, const Setting& name, const std::vector<Tool>& tools);
// Allows the tools of these names. `where` is blamed if one is unknown.
ToolChoice choose_tools(const Setting& where, const std::vector<std::string>& names, const std::vector<Tool>& tools);
// From an object with a mode and a list of tools, each of which stands for some names.
ToolChoice read_allowed_tools(const Setting& allowed, const std::vector<Tool>& tools,
                              FunctionRef<std::vector<std::string>(const Setting& entry)> names_of);
std::optional<ReasoningEffort> read_reasoning_effort(const Setting& effort);
// mm_processor_kwargs, whose keys are checked only where there is a picture or a sound.
Setting read_processor_kwargs(const Setting& body);

}  // namespace nybble::server
