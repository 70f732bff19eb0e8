#pragma once

#include "serving/job.h"

namespace nybble {

// The prompt of a chat request, what its tools mean for the reply, and its limit of tokens.
JobSpec read_conversation(const ServedModel& model, const Setting& body);
// The same with another template than the model's.
JobSpec read_conversation(const ServedModel& model, const Setting& body, const ChatTemplate& chat_template);

// Fails unless `variables` is absent, or an object with no reserved name among its keys.
void require_template_variables(const Setting& variables);

}  // namespace nybble
