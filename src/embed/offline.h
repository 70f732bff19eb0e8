#pragma once

#include "server/job.h"

namespace nybble::embed {

// A request of vLLM's offline API: the fields of a completion with one prompt, or "messages" and what goes with them,
// and maybe a "template". The reply is not split, and may end early at the end of the context.
server::Job read_offline(const server::ServedModel& model, const Setting& body);

}  // namespace nybble::embed
