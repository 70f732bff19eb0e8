#include "options/serve_setup.h"

#include <algorithm>

#include "checkpoint/peft.h"
#include "options/usage_error.h"

namespace nybble::options {
namespace {

// As vLLM's.
int default_sequences(const Platform& platform) {
  constexpr uint64_t kLargeGpuBytes = uint64_t{70} << 30;
  return platform.device != Device::kCpu && platform.memory_bytes >= kLargeGpuBytes ? 1024 : 256;
}

// NAME=PATH, or {"name": ..., "path": ...}.
ServedAdapter read_lora_module(const std::string& text) {
  const size_t sign = text.find('=');
  ServedAdapter adapter = {text.substr(0, sign), sign == std::string::npos ? "" : text.substr(sign + 1)};
  if (text.starts_with('{')) {
    const Setting fields = Setting::parse(text, "--lora-modules");
    adapter = {fields["name"].as<std::string>(), fields["path"].as<std::string>()};
  }
  if (adapter.name.empty() || adapter.root.empty()) fail_usage("--lora-modules takes NAME=PATH, not {}", text);
  return adapter;
}

void add_adapter(ServedAdapter adapter, const std::filesystem::path& folder, ServedModel& served) {
  if (served.find_adapter(adapter.name) != nullptr || std::ranges::count(served.names, adapter.name) > 0)
    fail_usage("--lora-modules: the name {} is taken", adapter.name);
  adapter.weights = std::make_shared<const Adapter>(read_peft_adapter(folder, served.adapter_limits));
  served.adapters.push_back(std::move(adapter));
}

}  // namespace

ServeSetup ServeSetup::make(const ModelOptions& model, const ServingOptions& options) {
  EngineOptions engine_options = model.resolved();
  const Platform platform = model.platform();
  if (engine_options.max_num_seqs == 0) engine_options.max_num_seqs = default_sequences(platform);
  engine_options.scores = true;
  engine_options.checkpoint.pooling = model.pooling;
  engine_options.media.is_wanted = !options.skip_tokenizer_init;

  // These are small, and a wrong one should not wait for the model's download.
  std::vector<std::pair<ServedAdapter, std::filesystem::path>> adapters;
  for (const std::string& text : options.lora_modules) {
    const ServedAdapter adapter = read_lora_module(text);
    adapters.emplace_back(adapter, resolve_adapter(adapter.root, model.hub_options()));
  }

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
  for (const auto& [adapter, own_folder] : adapters) add_adapter(adapter, own_folder, served);
  return {std::move(plan), std::move(served)};
}

}  // namespace nybble::options
