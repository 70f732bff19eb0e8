#pragma once

// The server of --data-parallel-size, which holds the port and no model. It checks access, and passes each request to
// one of its replicas, which are whole servers in processes of their own. `nybble serve` calls run_front().

#include "server/http.h"
#include "server/replicas/process.h"
#include "serving/options.h"

namespace nybble::server {

// Starts the replicas, and answers requests until a signal has come and those in progress have ended.
// `serving` must have its max_request_memory.
void run_front(HttpServer& http, const std::vector<ReplicaCommand>& replicas, const ServingOptions& serving,
               const Options& options);

// A replica's own options: the front has checked access and ended TLS, and logs the routes that it answers.
Options replica_options(const Options& front, int index);

}  // namespace nybble::server
