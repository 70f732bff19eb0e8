#pragma once

// JSON, errors and events as they go over HTTP. Errors have OpenAI's shape.

#include <string>

#include "server/http.h"
#include "serving/json_text.h"

namespace nybble::server {

HttpResponse json_response(const Json& value);

// A server-sent event: "data: ..." and an empty line.
SharedText event_of(const SharedText& json);
inline constexpr const char* kLastEvent = "data: [DONE]\n\n";

class ApiError {
 public:
  ApiError(int status, std::string message) : status_(status), message_(std::move(message)) {}
  explicit ApiError(const RequestError& error);

  HttpResponse response() const;
  // The end of a stream that has failed.
  SharedText last_events() const;

 private:
  Json json() const;

  int status_;
  std::string message_;
  const char* param_ = nullptr;
};

}  // namespace nybble::server
