#include "server/protocols/api_error.h"

#include "base/json_value.h"

namespace nybble::server {
namespace {

// As vLLM names them.
const char* type_of(int status) {
  switch (status) {
    case 401:
      return "AuthenticationError";
    case 403:
      return "PermissionDeniedError";
    case 404:
      return "NotFoundError";
    case 429:
      return "RateLimitError";
    case 503:
      return "ServiceUnavailableError";
    default:
      return status < 500 ? "BadRequestError" : "InternalServerError";
  }
}

const char* anthropic_type_of(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

int status_of(RequestError::Kind kind) {
  using enum RequestError::Kind;
  switch (kind) {
    case kInvalid:
    case kContextFull:
      return 400;
    case kUnknownModel:
    case kUnknownResponse:
      return 404;
    case kBusy:
      return 429;
    case kUnavailable:
      return 503;
    case kInternal:
      break;
  }
  return 500;
}

}  // namespace

SharedText event_of(const SharedText& json) { return std::move(SharedText("data: ").join(json).add("\n\n")); }

ApiError::ApiError(const RequestError& error)
    : status_(status_of(error.kind())), message_(error.what()), kind_(error.kind()) {}

SharedText ApiError::last_events() const { return event_of(to_text(json(ErrorShape::kCompletions))).add(kLastEvent); }

Json ApiError::json(ErrorShape shape) const {
  if (shape == ErrorShape::kMessages)
    return {{"type", "error"}, {"error", {{"type", anthropic_type_of(status_)}, {"message", message_}}}};
  const bool names_cause = shape == ErrorShape::kResponses && kind_ == RequestError::Kind::kContextFull;
  return {{"error",
           {{"message", message_},
            {"type", type_of(status_)},
            {"param", kind_ == RequestError::Kind::kUnknownModel ? Json("model") : Json()},
            {"code", names_cause ? Json("context_length_exceeded") : Json(status_)}}}};
}

}  // namespace nybble::server
