#pragma once

// What the flags of `nybble serve` say about HTTP, beside the rest.

#include <string>
#include <vector>

#include "serving/options.h"

namespace nybble::server {

struct Options : ServingOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 takes a free one
  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_origins;  // besides the server's own; "*", "null" or from canonical_origin()
  std::vector<std::string> allowed_hosts;    // besides loopback's; "*" or an Authority's host
  double header_seconds = 10;
  double drain_seconds = 30;
};

}  // namespace nybble::server
