#pragma once

#include "server/job.h"

namespace nybble::server {

// The prompt of a chat request, what its tools mean for the reply, and its limit of tokens.
JobSpec read_conversation(const ServedModel& model, const Setting& body);
// The same with another template than the model's.
JobSpec read_conversation(const ServedModel& model, const Setting& body, const ChatTemplate& chat_template);

}  // namespace nybble::server
