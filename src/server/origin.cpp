#include "server/origin.h"

#include <arpa/inet.h>

#include <algorithm>

#include "base/strings.h"

namespace nybble::server {
namespace {

constexpr std::string_view kHostNameCharacters = "abcdefghijklmnopqrstuvwxyz0123456789-._";
constexpr std::string_view kUrlSchemeCharacters = "abcdefghijklmnopqrstuvwxyz0123456789-.+";

bool consists_of(std::string_view text, std::string_view characters) {
  return !text.empty() && text.find_first_not_of(characters) == std::string_view::npos;
}

std::optional<in6_addr> bracketed_address(const std::string& host) {
  if (!host.starts_with('[') || !host.ends_with(']')) return std::nullopt;
  in6_addr address{};
  const bool is_valid = ::inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &address) == 1;
  return is_valid ? std::optional(address) : std::nullopt;
}

}  // namespace

std::optional<Authority> Authority::parse(std::string_view text) {
  const size_t colon = std::min(text.find(':', text.starts_with('[') ? text.find(']') : 0), text.size());
  Authority authority{.host = ascii_lower(text.substr(0, colon))};
  if (colon < text.size()) {
    authority.port = text.substr(colon + 1);
    if (authority.port.size() > 5 || !consists_of(authority.port, "0123456789")) return std::nullopt;
  }
  if (bracketed_address(authority.host)) return authority;
  if (authority.host.ends_with('.')) authority.host.pop_back();
  return consists_of(authority.host, kHostNameCharacters) ? std::optional(authority) : std::nullopt;
}

bool Authority::is_loopback() const {
  constexpr uint8_t kLoopbackNetwork = 127;
  if (const std::optional<in6_addr> address = bracketed_address(host)) {
    return IN6_IS_ADDR_LOOPBACK(&*address) ||
           (IN6_IS_ADDR_V4MAPPED(&*address) && address->s6_addr[12] == kLoopbackNetwork);
  }
  if (in_addr address{}; ::inet_pton(AF_INET, host.c_str(), &address) == 1)
    return ntohl(address.s_addr) >> 24 == kLoopbackNetwork;
  return host == "localhost" || host.ends_with(".localhost");
}

std::optional<std::string> canonical_origin(std::string_view text) {
  const size_t separator = text.find("://");
  if (separator == std::string_view::npos) return std::nullopt;
  const std::string scheme = ascii_lower(text.substr(0, separator));
  text.remove_prefix(separator + 3);
  if (text.ends_with('/')) text.remove_suffix(1);
  if (scheme == "file" && text.empty()) return "file://";  // as desktop applications send it
  const std::optional<Authority> authority = Authority::parse(text);
  if (!authority || !consists_of(scheme, kUrlSchemeCharacters)) return std::nullopt;
  const std::string& port = authority->port;
  const bool is_default = port.empty() || (scheme == "http" && port == "80") || (scheme == "https" && port == "443");
  return scheme + "://" + authority->host + (is_default ? "" : ":" + port);
}

}  // namespace nybble::server
