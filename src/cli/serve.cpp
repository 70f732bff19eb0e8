#include "cli/commands.h"
#include "options/serve_setup.h"
#include "server/server.h"

namespace nybble::cli {

void serve(const ModelOptions& model, const ServingOptions& serving, const server::Options& options) {
  server::HttpServer http(options);
  auto [plan, served] = options::ServeSetup::make(model, serving);
  const server::PlanFacts facts{plan_json(plan), std::ranges::max(plan.memory.kv_kinds, {}, &KvKind::pages).pages,
                                plan.prefix_caching};
  Engine engine(std::move(plan));
  server::run_server(http, engine, served, facts, serving, options);
}

}  // namespace nybble::cli
