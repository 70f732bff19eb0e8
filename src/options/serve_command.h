#pragma once

// The parser of `serve`'s options: command line, YAML file and environment. The program calls it, and so do the C and
// Python libraries, which take the same flags.

#include <map>
#include <string>
#include <vector>

#include "options/model_options.h"
#include "serving/options.h"

namespace nybble::options {

using Environment = std::map<std::string, std::string>;

// The flags that matter only to a command that listens, as they were given. The C and Python libraries ignore them.
struct ListenFlags {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::vector<std::string> api_keys;
  std::string allowed_origins = "[]";  // a JSON list
  std::vector<std::string> allowed_hosts;
  double header_seconds = 10;
  double drain_seconds = 30;
  bool disables_access_log = false;
  std::string unlogged_paths = "/health,/ping,/metrics";
  std::string ssl_certfile;
  std::string ssl_keyfile;
  std::string ssl_ca_certs;
  int ssl_cert_reqs = 0;
  std::string ssl_ciphers;
  bool refreshes_ssl = false;
};

struct ServeCommand {
  bool wants_help = false;  // if so, nothing else is filled in
  ModelOptions model;       // with max_num_seqs = 0 unless it was given
  ServingOptions serving;
  ListenFlags listen;
  int replicas = 1;
  std::vector<std::string> notices;
};

// Takes what follows `vllm serve`. Throws a UsageError for a line that makes no sense, and an Error for one that asks
// for what cannot be honoured. No message holds a key.
ServeCommand parse_serve_command(const std::vector<std::string>& arguments, const Environment& environment);

}  // namespace nybble::options
