#pragma once

// The parts of a chat request that must reach the prompt. make_chat_prompt has the template track them, and asks here
// which of them it left out.

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/prompt.h"
#include "text/template/chat_template.h"

namespace nybble {

struct RequestPart {
  enum class Kind {
    kMessage,  // all but its content and calls: a name, ids, or reasoning, which templates drop on purpose
    kInstruction,
    kUserText,
    kAssistantText,
    kOtherText,
    kCall,
    kTool,
    kDocument,
  };

  Kind kind;
  const Json* value;
  const Json* message = nullptr;  // that it is in
};

// Points into the request, whose messages have a role and a content.
class RequestParts {
 public:
  RequestParts(const Json& request, bool with_tools);

  const TrackedValues& tracked() const { return tracked_; }
  // Null for the template's text, and for that of other variables.
  const RequestPart* of(const PromptSpan& span) const { return span.source == 0 ? nullptr : &parts_[span.source - 1]; }

  // Those that have something to say, and of which the prompt shows nothing.
  std::vector<RequestPart> missing_from(const Prompt& prompt, const ChatTemplate& chat_template) const;

 private:
  void add(RequestPart::Kind kind, const Json& value, const Json* message = nullptr);
  void add_list(RequestPart::Kind kind, const Json& owner, const char* key, const Json* message = nullptr);

  std::vector<RequestPart> parts_;
  TrackedValues tracked_;
};

// The error for a part that the template leaves out.
std::string omission_of(const RequestPart& part);

}  // namespace nybble
