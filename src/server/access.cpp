#include "server/access.h"

#include <algorithm>

#include "base/strings.h"
#include "server/json_response.h"
#include "server/origin.h"

namespace nybble::server {
namespace {

constexpr size_t kMaxShownName = 256;

// Takes as long wherever they differ.
bool same_secret(std::string_view given, std::string_view key) {
  volatile size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size() && !key.empty(); ++i)
    difference = difference | static_cast<uint8_t>(given[i] ^ key[i % key.size()]);
  return difference == 0;
}

bool is_listed(const std::vector<std::string>& list, std::string_view name) {
  return std::ranges::find(list, name) != list.end();
}

bool is_allowed_origin(std::string_view origin, const Options& options) {
  return is_listed(options.allowed_origins, "*") ||
         is_listed(options.allowed_origins, canonical_origin(origin).value_or(std::string(origin)));
}

// Whether the page came from this server, by whatever port or proxy the browser reaches it.
bool is_own_origin(const HttpRequest& request) {
  const std::optional<std::string> origin = canonical_origin(request.header("origin"));
  if (!origin) return false;
  // A proxy may rewrite Host. Only the browser can set this header, which it does for HTTPS and for localhost.
  if (request.header("sec-fetch-site") == "same-origin") return true;
  const std::string host(request.header("host"));
  return origin == canonical_origin("http://" + host) || origin == canonical_origin("https://" + host);
}

}  // namespace

SiteFilter::SiteFilter(const Options& options, std::string_view url) : options_(options) {
  // On any other address clients come by names that the server cannot know, unless they are listed.
  const std::optional<Authority> own = Authority::parse(url.substr(url.rfind('/') + 1));
  checks_host_ = !own || own->is_loopback() || !options.allowed_hosts.empty();
}

bool SiteFilter::allows_host(std::string_view header) const {
  if (!checks_host_ || header.empty() || is_listed(options_.allowed_hosts, "*")) return true;
  const std::optional<Authority> asked = Authority::parse(header);
  if (!asked) return false;
  // A client that connects to 0.0.0.0 reaches its own machine.
  return asked->is_loopback() || asked->host == "0.0.0.0" || asked->host == ascii_lower(options_.host) ||
         is_listed(options_.allowed_hosts, asked->host);
}

std::optional<HttpResponse> SiteFilter::refusal(const HttpRequest& request) const {
  if (const std::string_view host = request.header("host"); !allows_host(host)) {
    return error_response(
        request, ApiError(403, fmt::format("this server does not answer to the host {}; --allowed-hosts adds a name",
                                           host.substr(0, kMaxShownName))));
  }
  const std::string_view origin = request.header("origin");
  if (origin.empty() || is_own_origin(request) || is_allowed_origin(origin, options_)) return std::nullopt;
  return error_response(
      request, ApiError(403, fmt::format("pages from {} may not call this server; --allowed-origins adds an origin",
                                         origin.substr(0, kMaxShownName))));
}

bool has_valid_key(const HttpRequest& request, const Options& options) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view header = request.header("authorization");
  if (options.api_keys.empty()) return true;
  const auto is_key = [&](std::string_view given) {
    return std::ranges::count_if(options.api_keys, [&](const std::string& key) { return same_secret(given, key); }) > 0;
  };
  if (ascii_lower(header.substr(0, kScheme.size())) == kScheme && is_key(header.substr(kScheme.size()))) return true;
  const std::string_view anthropic_key = request.header("x-api-key");
  return !anthropic_key.empty() && is_key(anthropic_key);
}

Headers cors_headers(const HttpRequest& request, const Options& options) {
  const std::string origin(request.header("origin"));
  if (origin.empty() || !is_allowed_origin(origin, options)) return {};
  const bool allows_all = is_listed(options.allowed_origins, "*");
  Headers headers = {{"Access-Control-Allow-Origin", allows_all ? "*" : origin}, {"Vary", "Origin"}};
  if (request.method != "OPTIONS") return headers;
  headers.emplace_back("Access-Control-Allow-Methods", "GET, POST, DELETE");
  headers.emplace_back("Access-Control-Allow-Headers", request.header("access-control-request-headers"));
  headers.emplace_back("Access-Control-Max-Age", "600");
  return headers;
}

}  // namespace nybble::server
