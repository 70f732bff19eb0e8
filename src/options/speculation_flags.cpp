#include "options/speculation_flags.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json_value.h"
#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/config.h"
#include "models/families.h"

namespace nybble::options {
namespace {

using enum SpeculationOptions::Method;

constexpr const char* kFlag = "--speculative-config";
constexpr const char* kTokens = "num_speculative_tokens";
constexpr int kLongestMatch = 1024;

Setting merged(const SpeculationFlags& flags) {
  Json config = flags.config.empty() ? Json() : parse_json(flags.config, kFlag);
  if (config.is_null()) config = Json::object();
  if (!config.is_object()) fail("{} must be a JSON object", kFlag);
  if (flags.method) config["method"] = *flags.method;
  if (flags.model) config["model"] = *flags.model;
  if (flags.tokens) config[kTokens] = *flags.tokens;
  return {std::move(config), kFlag};
}

void note_other_keys(const Setting& config) {
  constexpr auto kKnown = std::to_array<std::string_view>(
      {"method", "model", kTokens, "revision", "quantization", "prompt_lookup_min", "prompt_lookup_max"});
  std::vector<std::string> others;
  for (const auto& [key, value] : config.entries()) {
    if (std::ranges::count(kKnown, key) == 0) others.push_back(key);
  }
  if (!others.empty()) notice("ignoring these keys of {}: {}", kFlag, join(others));
}

SpeculationOptions::Method method_of(const Setting& config) {
  const std::string model = config["model"].keyword();
  if (!config["method"] && !model.empty()) return model == "ngram" || model == "[ngram]" ? kNgram : kDrafter;
  const std::string method = config["method"].keyword("mtp");
  if (method == "ngram" || method == "ngram_gpu") return kNgram;
  if (method == "draft_model" || method == "eagle3") return kDrafter;
  if (method == "mtp" || method == "deepseek_mtp") return kMtp;
  if (method == "dummy") return kDummy;
  config["method"].reject(fmt::format("is '{}'; ngram, draft_model, eagle3 and mtp are supported", method));
}

// As in vLLM, either length alone sets both.
void read_matches(const Setting& config, SpeculationOptions& options) {
  const Setting shortest = config["prompt_lookup_min"];
  const Setting longest = config["prompt_lookup_max"];
  options.longest_match = read_size(longest | shortest, options.longest_match, kLongestMatch);
  options.shortest_match = read_size(shortest, options.longest_match, options.longest_match);
}

// Returns the number of drafts that it recommends, if it does.
Setting find_drafter(const Setting& config, HubOptions hub, SpeculationOptions& options) {
  if (!config["model"]) config["model"].reject("must name the drafter");
  hub.revision = config["revision"].value_or<std::string>("main");
  options.folder = resolve_model(config["model"].as<std::string>(), Fetch::kConfig, hub);
  options.quantization = config["quantization"].keyword();
  const Setting own = load_config(options.folder, "");
  if (config["method"].keyword() == "eagle3" && !is_eagle3(own))
    config["model"].reject("is no EAGLE-3 drafter; a language model takes the method draft_model");
  const std::vector<Setting> proposals = own["speculators_config"]["proposal_methods"].items();
  return proposals.empty() ? Setting() : proposals.front()["speculative_tokens"];
}

}  // namespace

SpeculationOptions SpeculationFlags::resolved(FunctionRef<HubOptions()> hub, bool dummy_weights) const {
  const Setting settings = merged(*this);
  if (settings.entries().empty()) return {};
  note_other_keys(settings);
  SpeculationOptions options{.method = method_of(settings), .dummy_weights = dummy_weights};
  Setting count = settings[kTokens];
  if (options.method == kNgram) read_matches(settings, options);
  if (options.method == kDrafter) count = count | find_drafter(settings, hub(), options);
  options.drafts = read_size(count, options.method == kMtp ? 1 : 0, kMaxDrafts);
  return options;
}

void SpeculationFlags::fetch_weights(const SpeculationOptions& options, HubOptions hub,
                                     const DownloadCheck& check) const {
  // A folder of the hub's cache is named after its commit. For any other folder the revision is not read.
  hub.revision = options.folder.filename();
  resolve_model(merged(*this)["model"].as<std::string>(), Fetch::kEverything, hub, check);
}

}  // namespace nybble::options
