#include "server/access.h"

#include <algorithm>

#include "base/strings.h"

namespace nybble::server {
namespace {

// Takes as long wherever they differ.
bool same_secret(std::string_view given, std::string_view key) {
  volatile size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size() && !key.empty(); ++i)
    difference = difference | static_cast<uint8_t>(given[i] ^ key[i % key.size()]);
  return difference == 0;
}

}  // namespace

bool has_valid_key(const HttpRequest& request, const Options& options) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view header = request.header("authorization");
  if (options.api_keys.empty()) return true;
  if (ascii_lower(header.substr(0, kScheme.size())) != kScheme) return false;
  return std::ranges::count_if(options.api_keys, [&](const std::string& key) {
           return same_secret(header.substr(kScheme.size()), key);
         }) > 0;
}

Headers cors_headers(const HttpRequest& request, const Options& options) {
  const std::string origin(request.header("origin"));
  const bool allows_all = std::ranges::count(options.allowed_origins, "*") > 0;
  if (origin.empty() || (!allows_all && std::ranges::count(options.allowed_origins, origin) == 0)) return {};
  Headers headers = {{"Access-Control-Allow-Origin", allows_all ? "*" : origin}, {"Vary", "Origin"}};
  if (request.method != "OPTIONS") return headers;
  headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
  headers.emplace_back("Access-Control-Allow-Headers", request.header("access-control-request-headers"));
  headers.emplace_back("Access-Control-Max-Age", "600");
  return headers;
}

}  // namespace nybble::server
