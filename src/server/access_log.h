#pragma once

// A line on standard error for each request, with its route, status, counts and times, and none of its text. The Gate
// calls it on the HTTP thread when an exchange ends.

#include "server/http.h"
#include "server/options.h"

namespace nybble::server {

class AccessLog {
 public:
  explicit AccessLog(const Options& options) : options_(options) {}

  // Neither throws nor waits. Lines that standard error has no room for are dropped, and a later note counts them.
  void write(std::string_view method, std::string_view path, const Outcome& outcome);

 private:
  const Options& options_;
  uint64_t dropped_ = 0;
};

}  // namespace nybble::server
