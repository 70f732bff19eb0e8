#pragma once

// The protocols that generate, a file each. One reads its JSON into a GenerationRequest, and gives make_job() that and
// a ProtocolWriter for its replies. The server calls them on worker threads, and the C library on its caller's. They
// throw on a bad request.

#include "server/protocols/response_store.h"
#include "serving/job.h"

namespace nybble::server {

// The most that a body's JSON values and the prompt made from them take, for each of its bytes.
inline constexpr uint64_t kMemoryPerBodyByte = 64;

Job read_completion(const ServedModel& model, const Setting& body);
Job read_chat(const ServedModel& model, const Setting& body);
Job read_response(const ServedModel& model, const Setting& body, const std::shared_ptr<ResponseStore>& store);
Job read_generate(const ServedModel& model, const Setting& body);
Job read_anthropic_message(const ServedModel& model, const Setting& body);

// Those of a model that pools.
Job read_embeddings(const ServedModel& model, const Setting& body);
Job read_score(const ServedModel& model, const Setting& body);
Job read_rerank(const ServedModel& model, const Setting& body);

// The length of the prompt that read_anthropic_message() would make, even if it passes the context.
Json count_message_tokens(const ServedModel& model, const Setting& body);

}  // namespace nybble::server
