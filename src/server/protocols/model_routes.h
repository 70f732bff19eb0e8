#pragma once

// The JSON of the routes that need no engine, such as /v1/models and /tokenize, for server.cpp.

#include "serving/served_model.h"

namespace nybble::server {

Json list_models(const ServedModel& model, int64_t started);
Json tokenizer_info(const ServedModel& model);
Json tokenize(const ServedModel& model, const Setting& body);
Json detokenize(const ServedModel& model, const Setting& body);

}  // namespace nybble::server
