#include "server/json_response.h"

#include "base/json_value.h"

namespace nybble::server {

HttpResponse json_response(const Json& value) { return {200, "application/json", to_text(value)}; }

HttpResponse error_response(const HttpRequest& request, const ApiError& error) {
  ErrorShape shape = ErrorShape::kCompletions;
  if (request.path.starts_with("/v1/responses")) shape = ErrorShape::kResponses;
  if (request.path.starts_with("/v1/messages")) shape = ErrorShape::kMessages;
  HttpResponse response = json_response(error.json(shape));
  response.status = error.status();
  if (error.status() == 429 || error.status() == 503) response.headers.emplace_back("Retry-After", "1");
  if (error.status() == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace nybble::server
