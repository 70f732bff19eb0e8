#pragma once

// What a model's generation_config.json asks for, for `nybble run` and the server. Each field of transformers'
// GenerationConfig is applied, refused by name, or has no bearing on which tokens are drawn.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"

namespace nybble {

struct GenerationSources {
  std::string source = "auto";   // the model's file; "vllm" for neutral defaults; or another folder
  std::string overrides;         // a JSON object of changes to that file, or empty
  std::string config_overrides;  // the same for config.json, which names end tokens too
};

struct GenerationConfig {
  static GenerationConfig load(const std::filesystem::path& model_folder, const GenerationSources& sources = {});

  SamplingParams defaults;  // for what a request leaves unset
  bool asks_for_sampling = false;
  // The operator's limit on every reply. A model's own max_new_tokens is only a default.
  std::optional<int> max_tokens_cap;
  std::vector<int32_t> end_tokens;
  std::vector<std::string> stop_strings;
  bool skip_special_tokens = true;
};

}  // namespace nybble
