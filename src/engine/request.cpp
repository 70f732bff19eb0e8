#include "engine/request.h"

#include <cmath>

#include "base/error.h"
#include "base/json.h"

namespace nybble {

void SamplingParams::validate() const {
  const auto require = [](bool holds, std::string_view name, double value, std::string_view range) {
    if (!holds || !std::isfinite(value)) fail("{} must be {}, not {:g}", name, range, value);
  };
  require(temperature >= 0, "temperature", temperature, "0 or more");
  require(top_k >= -1, "top_k", top_k, "positive, or 0 or -1 for no limit");
  require(top_p > 0 && top_p <= 1, "top_p", top_p, "above 0 and at most 1");
  require(min_p >= 0 && min_p <= 1, "min_p", min_p, "from 0 to 1");
  require(repetition_penalty > 0, "repetition_penalty", repetition_penalty, "above 0");
  require(std::abs(presence_penalty) <= 2, "presence_penalty", presence_penalty, "from -2 to 2");
  require(std::abs(frequency_penalty) <= 2, "frequency_penalty", frequency_penalty, "from -2 to 2");
  require(max_tokens.value_or(1) >= 1, "max_tokens", max_tokens.value_or(1), "at least 1");
}

SamplingParams recommended_sampling(const std::filesystem::path& model_folder) {
  const Setting generation = Setting::load_if_present(model_folder / "generation_config.json");
  SamplingParams sampling;
  const bool samples = generation["do_sample"].value_or(static_cast<bool>(generation["temperature"]));
  sampling.temperature = samples ? generation["temperature"].value_or(1.0F) : 0;
  sampling.top_k = generation["top_k"].value_or(sampling.top_k);
  sampling.top_p = generation["top_p"].value_or(sampling.top_p);
  sampling.min_p = generation["min_p"].value_or(sampling.min_p);
  sampling.repetition_penalty = generation["repetition_penalty"].value_or(sampling.repetition_penalty);
  const Setting config = Setting::load(model_folder / "config.json");
  for (const Setting& file : {generation, config, config["text_config"]}) {
    for (const Setting& id : file["eos_token_id"].items()) sampling.stop_token_ids.push_back(id.as<int>());
  }
  return sampling;
}

}  // namespace nybble
