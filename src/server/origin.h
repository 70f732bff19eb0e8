#pragma once

// Reads the names in Host and Origin headers, for access.cpp and for the flags that allow them. Results are in the one
// spelling that browsers send, so that they can be compared as text.

#include <optional>
#include <string>
#include <string_view>

namespace nybble::server {

// HOST or HOST:PORT.
struct Authority {
  std::string host;  // in lower case, with no final dot; an IPv6 address has its brackets
  std::string port;  // empty if none is given

  static std::optional<Authority> parse(std::string_view text);

  // Whether it is localhost or a loopback address. No outside DNS server can give these a meaning.
  bool is_loopback() const;
};

// SCHEME://HOST[:PORT] in lower case, without the scheme's default port or a final slash. Nothing for any other text.
std::optional<std::string> canonical_origin(std::string_view text);

}  // namespace nybble::server
