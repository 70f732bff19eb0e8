#pragma once

// Puts JSON and errors into HTTP responses, for the routes and for a connection that refuses a request by itself.

#include "server/http.h"
#include "server/protocols/api_error.h"

namespace nybble::server {

HttpResponse json_response(const Json& value);
HttpResponse error_response(const ApiError& error);

}  // namespace nybble::server
