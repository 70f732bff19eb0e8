#pragma once

// The items and events of OpenAI's Responses API, for read_response().

#include "server/protocols/json_text.h"
#include "serving/reply.h"

namespace nybble::server {

// The fields of a request that its response repeats.
JsonMembers echo_of_request(const ServedModel& model, const Setting& body);

std::unique_ptr<ProtocolWriter> response_writer(const ServedModel& model, const Setting& body, JsonMembers echo,
                                                bool has_logprobs);

}  // namespace nybble::server
