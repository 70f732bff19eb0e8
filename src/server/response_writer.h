#pragma once

#include "server/reply.h"

namespace nybble::server {

// The items and events of OpenAI's Responses API.
std::unique_ptr<ProtocolWriter> response_writer(const Setting& body, const SamplingParams& sampling);

}  // namespace nybble::server
