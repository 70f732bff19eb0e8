#pragma once

// Loads config.json, and reads sizes and keywords from a Setting with checks of their range. Families, dialects and the
// server's protocols use the readers.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "base/json.h"

namespace nybble {

// config.json, with the JSON object `overrides` merged into it, if there is one.
Setting load_config(const std::filesystem::path& folder, const std::string& overrides);

// The language model's config: the whole file, or an object inside it in a multimodal model or a drafter.
Setting text_config(const Setting& config);

// A size of the model: from 1 to `most`. With a fallback it may be absent.
int read_size(const Setting& setting, int fallback = 0, int most = 1 << 24);

// Above zero, and finite as a float.
float read_positive(const Setting& setting, float fallback = 0);

// Whether a keyword is among `these` and not among the `others`. One in neither is an error.
bool is_one_of(const Setting& setting, const std::vector<std::string>& these, const std::vector<std::string>& others);

// Fails if the setting is there and says something else.
void require_keyword(const Setting& setting, const std::string& only);

}  // namespace nybble
