// The members of ModelOptions that download a model, and that refuse one which cannot run before its weights come.

#include "models/families.h"
#include "options/model_options.h"
#include "options/wrong_model.h"

namespace nybble::options {

std::filesystem::path ModelOptions::fetch(Fetch without_weights, const DownloadCheck& check) const {
  const DownloadCheck describe = [&](const std::filesystem::path& folder) {
    Checkpoint checkpoint(folder, {.config_overrides = engine.checkpoint.config_overrides, .dummy = true});
    describe_model(checkpoint);
  };
  HubOptions hub = hub_options();
  hub.revision = revision;
  const bool needs_weights = load_format != "dummy";
  refuse_wrong_path(model, needs_weights);
  try {
    return resolve_model(model, needs_weights ? Fetch::kEverything : without_weights, hub, check ? check : describe);
  } catch (const Error& error) {
    const std::string hint = hint_for_name(model);
    if (hint.empty()) throw;
    fail("{}; {}", error.what(), hint);
  }
}

std::filesystem::path ModelOptions::fetch_to_run(Fetch without_weights, const Platform& platform,
                                                 const EngineOptions& options, const DownloadCheck& first) const {
  bool is_checked = false;
  const DownloadCheck check = [&](const std::filesystem::path& folder) {
    if (std::exchange(is_checked, true)) return;
    if (first) first(folder);
    check_plan_without_weights(folder, platform, options);
  };
  std::filesystem::path folder = fetch(without_weights, check);
  const SpeculationOptions& drafter = options.speculation;
  if (drafter.method == SpeculationOptions::Method::kDrafter && !drafter.dummy_weights)
    speculation.fetch_weights(drafter, hub_options(), [&](const std::filesystem::path&) { check(folder); });
  return folder;
}

}  // namespace nybble::options
