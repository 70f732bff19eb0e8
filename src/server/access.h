#pragma once

// Who may use the server: API keys, the web pages that may call it (Origin), and the names that it answers to (Host).
// server.cpp asks before it reads a request's body.

#include <optional>
#include <string>
#include <string_view>

#include "server/http.h"
#include "server/options.h"

namespace nybble::server {

// Keeps other sites' pages out. A browser lets any page post to any address, so withholding CORS headers is not enough.
// And a site can point its own name at 127.0.0.1 (DNS rebinding), which only the Host header gives away.
class SiteFilter {
 public:
  // `url` is where the server listens. `options` must outlive this.
  SiteFilter(const Options& options, std::string_view url);

  // A 403 that names the flag which would allow the request, or nothing if it may go on.
  std::optional<HttpResponse> refusal(const HttpRequest& request) const;

 private:
  bool allows_host(std::string_view header) const;

  const Options& options_;
  bool checks_host_ = true;
};

// As a bearer token, or in Anthropic's x-api-key. True where no key is set.
bool has_valid_key(const HttpRequest& request, const Options& options);

// What lets a page of --allowed-origins read the response.
Headers cors_headers(const HttpRequest& request, const Options& options);

}  // namespace nybble::server
