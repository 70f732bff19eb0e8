#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "base/json.h"

namespace nybble {

// config.json, with the JSON object `overrides` merged into it, if there is one.
Setting load_config(const std::filesystem::path& folder, const std::string& overrides);

// A size of the model: from 1 to `most`. With a fallback it may be absent.
int read_size(const Setting& setting, int fallback = 0, int most = 1 << 24);

// Above zero, and finite as a float.
float read_positive(const Setting& setting, float fallback = 0);

}  // namespace nybble
