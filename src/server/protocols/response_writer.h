#pragma once

// The items and events of OpenAI's Responses API, for read_response().

#include "server/protocols/response_store.h"
#include "server/protocols/response_tools.h"
#include "serving/reply.h"

namespace nybble::server {

// What the writer keeps of a request.
struct ResponseContext {
  JsonMembers echo;  // the fields that the response repeats
  ResponseTools tools;
  std::shared_ptr<ResponseStore> store;  // null if the response is not to be stored
  JsonList history;                      // the items before its output, if it is
  bool has_logprobs = false;
};

JsonMembers echo_of_request(const ServedModel& model, const Setting& body, bool is_stored);

std::unique_ptr<ProtocolWriter> response_writer(const ServedModel& model, const Setting& body, ResponseContext context);

}  // namespace nybble::server
