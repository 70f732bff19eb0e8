#pragma once

// The protocol behind Python's LLM and AsyncLLM, for python/engine.cpp. Its reply has the fields of vLLM's
// RequestOutput.

#include "serving/job.h"

namespace nybble::embed {

// A request of vLLM's offline API: the fields of a completion with one prompt, or "messages" and what goes with them,
// and maybe a "template". The reply is not split, and may end early at the end of the context.
Job read_offline(const ServedModel& model, const Setting& body);

// The ids of such a request's "messages" or text, however many.
std::vector<int32_t> encode_offline(const ServedModel& model, const Setting& body);

}  // namespace nybble::embed
