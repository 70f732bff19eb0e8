#pragma once

// Puts JSON and errors into HTTP responses, for the routes and for a connection that refuses a request by itself.

#include "server/http.h"
#include "server/protocols/api_error.h"

namespace nybble::server {

HttpResponse json_response(const Json& value);
// In the shape of the protocol that the request's path belongs to.
HttpResponse error_response(const HttpRequest& request, const ApiError& error);

}  // namespace nybble::server
