#pragma once

// The HTTP server's routes, which join the sockets of http.h, the protocols and serving/'s Dispatcher. `nybble serve`
// calls run_server() once the model is loaded.

#include <string>

#include "engine/engine.h"
#include "server/http.h"
#include "server/options.h"
#include "serving/served_model.h"

namespace nybble::server {

// What the server tells of the plan that its engine was made from.
struct PlanFacts {
  std::string explanation;  // the JSON of `nybble explain`
  int kv_pages = 0;
  bool prefix_caching = false;
};

// Answers requests until a signal has come and those in progress have ended.
void run_server(HttpServer& http, Engine& engine, const ServedModel& model, const PlanFacts& plan,
                const ServingOptions& serving, const Options& options);

}  // namespace nybble::server
