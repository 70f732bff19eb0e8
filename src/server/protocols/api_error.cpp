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

int status_of(RequestError::Kind kind) {
  using enum RequestError::Kind;
  switch (kind) {
    case kInvalid:
      return 400;
    case kUnknownModel:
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
    : status_(status_of(error.kind())),
      message_(error.what()),
      param_(error.kind() == RequestError::Kind::kUnknownModel ? "model" : nullptr) {}

SharedText ApiError::last_events() const { return event_of(to_text(json())).add(kLastEvent); }

Json ApiError::json() const {
  return {{"error",
           {{"message", message_},
            {"type", type_of(status_)},
            {"param", param_ == nullptr ? Json() : Json(param_)},
            {"code", status_}}}};
}

}  // namespace nybble::server
