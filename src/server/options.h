#pragma once

// Where the HTTP server listens, whom it answers and how long it waits. cli/ fills this in from the flags.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace nybble::server {

// The values of --ssl-cert-reqs, which are those of Python's ssl module.
enum class ClientCertificate : uint8_t { kNotAsked, kOptional, kRequired };

// The files are in PEM format.
struct TlsOptions {
  std::string certificate_file;  // the server's, then those that lead to its authority
  std::string key_file;          // empty if the key is in that file too
  std::string authorities_file;  // that sign clients' certificates
  ClientCertificate client_certificate = ClientCertificate::kNotAsked;
  std::string ciphers;  // of TLS 1.2, in OpenSSL's syntax; empty for ours
  bool refreshes = false;
};

struct Options {
  std::string host;
  int port = 0;  // 0 takes a free one
  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_origins;  // besides the server's own; "*", "null" or from canonical_origin()
  std::vector<std::string> allowed_hosts;    // besides loopback's; "*" or an Authority's host
  double header_seconds = 0;                 // for a request's headers to arrive
  double drain_seconds = 0;                  // for requests to end at shutdown
  bool logs_requests = false;
  std::vector<std::string> unlogged_paths;  // while they succeed
  std::optional<TlsOptions> tls;
  std::optional<int> replica;  // its number, in a server that listens to a front and on no port
};

}  // namespace nybble::server
