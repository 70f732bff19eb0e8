#include "engine/generation_config.h"

#include "base/error.h"
#include "base/json_value.h"
#include "checkpoint/config.h"

namespace nybble {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";

// These choose tokens in ways that the sampler lacks.
void refuse_other_decoding(const Setting& given) {
  const auto refuse_unless = [](bool is_neutral, const Setting& field) {
    if (!is_neutral) field.reject("is not supported; --generation-config vllm runs the model without this file");
  };
  for (const char* name : {"num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"})
    refuse_unless(given[name].value_or(1.0) == 1, given[name]);
  for (const char* name : {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff",
                           "penalty_alpha", "min_length"}) {
    refuse_unless(given[name].value_or(0.0) == 0, given[name]);
  }
  for (const char* name :
       {"top_h", "sequence_bias", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "dola_layers",
        "exponential_decay_length_penalty", "watermarking_config", "token_healing", "force_words_ids", "constraints"}) {
    refuse_unless(given[name].json().empty() || given[name].json() == false, given[name]);
  }
}

std::vector<int32_t> read_banned_tokens(const Setting& given) {
  std::vector<int32_t> banned;
  for (const Setting& id : given["suppress_tokens"].items()) banned.push_back(id.as<int>());
  for (const Setting& word : given["bad_words_ids"].items()) {
    const std::vector<Setting> ids = word.items();
    if (ids.size() != 1) word.reject("is not supported, since only single tokens can be banned");
    banned.push_back(ids.front().as<int>());
  }
  return banned;
}

// Published files disagree with each other, so the tokens of all of them end a reply. An override replaces them.
std::vector<int32_t> read_end_tokens(const std::filesystem::path& folder, const GenerationSources& sources,
                                     const Setting& overrides, const Setting& chosen_file) {
  const Setting config = load_config(folder, sources.config_overrides);
  const std::vector<Setting> files =
      overrides["eos_token_id"]
          ? std::vector{overrides}
          : std::vector{chosen_file, Setting::load_if_present(folder / kGenerationFile), config, text_config(config)};
  std::vector<int32_t> tokens;
  for (const Setting& file : files) {
    for (const Setting& id : file["eos_token_id"].items()) {
      if (std::ranges::count(tokens, id.as<int>()) == 0) tokens.push_back(id.as<int>());
    }
  }
  return tokens;
}

}  // namespace

GenerationConfig GenerationConfig::load(const std::filesystem::path& model_folder, const GenerationSources& sources) {
  const bool is_models_own = sources.source == "auto";
  Setting file;
  if (is_models_own) {
    file = Setting::load_if_present(model_folder / kGenerationFile);
  } else if (sources.source != "vllm") {
    file = Setting::load(std::filesystem::path(sources.source) / kGenerationFile);
  }
  const Setting overrides =
      sources.overrides.empty() ? Setting() : Setting::parse(sources.overrides, "--override-generation-config");
  if (overrides["max_tokens"]) overrides["max_tokens"].reject("is called max_new_tokens here");
  const Setting given = overrides.over(file);
  refuse_other_decoding(given);

  // A temperature from the operator outweighs a file that turns sampling off.
  const Setting samples = overrides["temperature"] ? overrides["do_sample"] : given["do_sample"];
  const auto length = [](const Setting& setting) {
    return setting ? std::optional(read_size(setting, 0, std::numeric_limits<int>::max())) : std::nullopt;
  };
  GenerationConfig config;
  config.defaults = {.temperature = samples.value_or(true) ? given["temperature"].value_or(1.0F) : 0,
                     .top_k = given["top_k"].value_or(0),
                     .top_p = given["top_p"].value_or(1.0F),
                     .min_p = given["min_p"].value_or(0.0F),
                     .repetition_penalty = given["repetition_penalty"].value_or(1.0F),
                     .presence_penalty = given["presence_penalty"].value_or(0.0F),
                     .frequency_penalty = given["frequency_penalty"].value_or(0.0F),
                     .max_tokens = length(given["max_new_tokens"]),
                     .min_tokens = given["min_new_tokens"].value_or(0),
                     .banned_tokens = read_banned_tokens(given)};
  try {
    config.defaults.validate();
  } catch (const Error& error) {
    fail("in the generation config, {}", error.what());
  }
  config.asks_for_sampling = samples.value_or(static_cast<bool>(given["temperature"]));
  config.max_tokens_cap = length((is_models_own ? overrides : given)["max_new_tokens"]);
  config.end_tokens = read_end_tokens(model_folder, sources, overrides, file);
  for (const Setting& stop : given["stop_strings"].items()) config.stop_strings.push_back(stop.as<std::string>());
  config.skip_special_tokens = given["skip_special_tokens"].value_or(true);
  return config;
}

}  // namespace nybble
