#pragma once

#include <map>
#include <string>
#include <vector>

#include "options/model_options.h"
#include "server/options.h"

namespace nybble::options {

using Environment = std::map<std::string, std::string>;

struct ServeCommand {
  bool wants_help = false;  // if so, nothing else is filled in
  ModelOptions model;       // with max_num_seqs = 0 unless it was given
  server::Options server;
  std::vector<std::string> notices;
};

// Takes what follows `vllm serve`. Throws a UsageError for a line that makes no sense, and an Error for one that asks
// for what cannot be honoured. No message holds a key.
ServeCommand parse_serve_command(const std::vector<std::string>& arguments, const Environment& environment);

}  // namespace nybble::options
