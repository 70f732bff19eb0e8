#pragma once

// Who may ask: API keys, and the origins that a browser may ask from.

#include "server/http.h"
#include "server/options.h"

namespace nybble::server {

// True where no key is set.
bool has_valid_key(const HttpRequest& request, const Options& options);

Headers cors_headers(const HttpRequest& request, const Options& options);

}  // namespace nybble::server
