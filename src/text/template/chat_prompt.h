#pragma once

// From a conversation to the token ids of its prompt, for the server and the commands. The users' text stays text, and
// nothing that the template leaves out goes unnoticed.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

struct ChatPromptOptions {
  bool continue_final_message = false;
  bool add_special_tokens = false;
  // A template that has no place for tools gets them as a list in the system message. That suits a request whose calls
  // a grammar forces, or which allows none: the list teaches the model no syntax for a call of its own choice.
  bool may_list_tools = false;
  // Calls and results get Kimi's ids, functions.NAME:NUMBER, from which that model reads the function's name.
  bool ids_name_functions = false;
  // A system message later in the history stays in its place even where the template would move it to the start, which
  // costs an agent its whole cached prefix.
  bool keeps_instructions_in_place = false;
  // If set, this may change what the template rendered, before that is tokenized.
  std::function<void(Prompt&)> finish;
};

struct ChatPrompt {
  std::vector<int32_t> tokens;
  // The markup that opens the reply: what the template wrote after the last message, or around and in the assistant's
  // message that is continued. Parsers and grammars start from this, so nothing that a user wrote can mislead them.
  std::vector<int32_t> reply_opening;
  // An error's text, if a message, call, tool or document is not in the prompt, however the conversation is put.
  std::optional<std::string> omission;
  bool omits_instructions = false;  // a system or developer message is among those
};

// `request` is as for ChatTemplate::render. Each of its messages has a role, which is a string, and a content.
ChatPrompt make_chat_prompt(const ChatTemplate& chat_template, const Tokenizer& tokenizer, Json request,
                            const ChatPromptOptions& options = {});

}  // namespace nybble
