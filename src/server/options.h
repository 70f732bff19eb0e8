#pragma once

// Where the HTTP server listens, whom it answers and how long it waits. cli/ fills this in from the flags.

#include <string>
#include <vector>

namespace nybble::server {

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
};

}  // namespace nybble::server
