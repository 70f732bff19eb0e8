#include "options/serve_setup.h"

namespace nybble::options {
namespace {

// As vLLM's.
int default_sequences(const Platform& platform) {
  constexpr uint64_t kLargeGpuBytes = uint64_t{70} << 30;
  return platform.device != Device::kCpu && platform.memory_bytes >= kLargeGpuBytes ? 1024 : 256;
}

}  // namespace

ServeSetup ServeSetup::make(const ModelOptions& model, const ServingOptions& options) {
  EngineOptions engine_options = model.resolved();
  const Platform platform = model.platform();
  if (engine_options.max_num_seqs == 0) engine_options.max_num_seqs = default_sequences(platform);
  engine_options.scores = true;
  engine_options.checkpoint.pooling = model.pooling;
  engine_options.media.is_wanted = !options.skip_tokenizer_init;

  const bool needs_own_text = options.tokenizer.empty() && !options.skip_tokenizer_init;
  const bool other_text = !options.tokenizer.empty() && !options.skip_tokenizer_init;
  std::filesystem::path text_folder =
      other_text ? resolve_model(options.tokenizer, Fetch::kText, model.hub_options()) : "";
  const auto check_tokenizer = [&](const std::filesystem::path& own) {
    if (!options.skip_tokenizer_init) Tokenizer::load(other_text ? text_folder : own);
  };
  const std::filesystem::path folder =
      model.fetch_to_run(needs_own_text ? Fetch::kText : Fetch::kConfig, platform, engine_options, check_tokenizer);
  if (!other_text) text_folder = folder;
  Plan plan = make_plan(folder, platform, engine_options);
  ServedModel served(model.model, folder, text_folder, options, plan.backend.limits);
  served.adopt(plan, options);
  return {std::move(plan), std::move(served)};
}

}  // namespace nybble::options
