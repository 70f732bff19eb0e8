#include "server/api_error.h"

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

HttpResponse json_response(const Json& value) { return {200, "application/json", to_text(value)}; }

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

HttpResponse ApiError::response() const {
  HttpResponse response = json_response(json());
  response.status = status_;
  if (status_ == 429 || status_ == 503) response.headers.emplace_back("Retry-After", "1");
  if (status_ == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace nybble::server
