#include "server/api_error.h"

#include "base/json_value.h"
#include "base/log.h"
#include "base/work_pool.h"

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

}  // namespace

HttpResponse json_response(const Json& value) { return {200, "application/json", to_text(value)}; }

ApiError ApiError::current() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const Error& error) {
    return {400, error.what()};
  } catch (const Cancelled&) {
    return {503, "the server has shut down"};
  } catch (const std::bad_alloc&) {
    return {503, std::string(kOutOfMemory)};
  } catch (const std::exception& error) {
    warning("a request failed: {}", error.what());
    return {500, error.what()};
  }
}

Json ApiError::json() const {
  return {{"error",
           {{"message", what()},
            {"type", type_of(status_)},
            {"param", param_.empty() ? Json() : Json(param_)},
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
