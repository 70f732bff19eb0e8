#pragma once

// Errors in the shape that each protocol's clients expect, and the server-sent events that the protocols' streams are
// made of.

#include <optional>
#include <string>

#include "server/protocols/json_text.h"
#include "serving/request_error.h"

namespace nybble::server {

// "data: ..." and an empty line.
SharedText event_of(const SharedText& json);
inline constexpr const char* kLastEvent = "data: [DONE]\n\n";

enum class ErrorShape {
  kCompletions,  // OpenAI's, with vLLM's types and the status as its code
  kResponses,    // the same, but a full context has the code that makes Codex compact its history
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
  std::optional<RequestError::Kind> kind_;
};

}  // namespace nybble::server
