#pragma once

// Errors in the shape that each protocol's clients expect, and the server-sent events that the protocols' streams are
// made of.

#include <string>

#include "server/protocols/json_text.h"
#include "serving/request_error.h"

namespace nybble::server {

// "data: ..." and an empty line.
SharedText event_of(const SharedText& json);
inline constexpr const char* kLastEvent = "data: [DONE]\n\n";

enum class ErrorShape {
  kCompletions,  // OpenAI's, with vLLM's types and the status as its code
  kMessages,     // Anthropic's
};

class ApiError {
 public:
  ApiError(int status, std::string message) : status_(status), message_(std::move(message)) {}
  explicit ApiError(const RequestError& error);

  int status() const { return status_; }
  Json json(ErrorShape shape) const;
  // The end of a stream of completions that has failed.
  SharedText last_events() const;

 private:
  int status_;
  std::string message_;
  const char* param_ = nullptr;
};

}  // namespace nybble::server
