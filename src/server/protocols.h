#pragma once

// The routes that generate, each of which turns its protocol's JSON into a Job with a writer for its replies. They run
// on worker threads, and throw on a bad request.

#include "serving/job.h"

namespace nybble::server {

Job read_completion(const ServedModel& model, const Setting& body);
Job read_chat(const ServedModel& model, const Setting& body);
Job read_response(const ServedModel& model, const Setting& body);
Job read_generate(const ServedModel& model, const Setting& body);

}  // namespace nybble::server
