#include "backends/registry/registry.h"
#include "cli/commands.h"
#include "server/server.h"

namespace nybble::cli {
namespace {

// As vLLM's.
int default_sequences(const Platform& platform) {
  constexpr uint64_t kLargeGpuBytes = uint64_t{70} << 30;
  return platform.device != Device::kCpu && platform.memory_bytes >= kLargeGpuBytes ? 1024 : 256;
}

}  // namespace

void serve(const ModelOptions& model, const server::Options& options) {
  EngineOptions engine_options = model.resolved();
  const Platform platform = detect_platform(model.device);
  if (engine_options.max_num_seqs == 0) engine_options.max_num_seqs = default_sequences(platform);
  engine_options.scores = true;
  server::HttpServer http(options.host, options.port, options.header_seconds);

  const bool needs_own_text = options.tokenizer.empty() && !options.skip_tokenizer_init;
  const std::filesystem::path folder = model.fetch(needs_own_text ? Fetch::kText : Fetch::kConfig);
  const bool other_text = !options.tokenizer.empty() && !options.skip_tokenizer_init;
  const std::filesystem::path text_folder =
      other_text ? resolve_model(options.tokenizer, Fetch::kText, HubOptions::from_environment()) : folder;
  Plan plan = make_plan(folder, platform, engine_options);
  const server::ServedModel served(model.model, folder, text_folder, options, plan.backend.limits);
  const server::PlanFacts facts{plan_json(plan), std::ranges::max(plan.memory.kv_kinds, {}, &KvKind::pages).pages,
                                plan.prefix_caching};
  Engine engine(std::move(plan));
  server::run_server(http, engine, served, facts, options);
}

}  // namespace nybble::cli
