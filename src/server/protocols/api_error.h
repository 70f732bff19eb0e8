#pragma once

// Errors in OpenAI's shape, and the server-sent events that the protocols' streams are made of.

#include <string>

#include "server/protocols/json_text.h"
#include "serving/request_error.h"

namespace nybble::server {

// "data: ..." and an empty line.
SharedText event_of(const SharedText& json);
inline constexpr const char* kLastEvent = "data: [DONE]\n\n";

class ApiError {
 public:
  ApiError(int status, std::string message) : status_(status), message_(std::move(message)) {}
  explicit ApiError(const RequestError& error);

  int status() const { return status_; }
  Json json() const;
  // The end of a stream that has failed.
  SharedText last_events() const;

 private:
  int status_;
  std::string message_;
  const char* param_ = nullptr;
};

}  // namespace nybble::server
