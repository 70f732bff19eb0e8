#include "checkpoint/config.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace nybble {

Setting load_config(const std::filesystem::path& folder, const std::string& overrides) {
  const std::string path = folder / "config.json";
  Json config = parse_json(read_file(path), path);
  if (!config.is_object()) fail("{} must hold a JSON object", path);
  if (!overrides.empty()) {
    const Json changes = parse_json(overrides, "--hf-overrides");
    if (!changes.is_object()) fail("--hf-overrides must be a JSON object");
    config.merge_patch(changes);
  }
  return {std::move(config), path};
}

int read_size(const Setting& setting, int fallback, int most) {
  const int size = fallback > 0 ? setting.value_or(fallback) : setting.as<int>();
  if (size < 1 || size > most) setting.reject(fmt::format("must be from 1 to {}, not {}", most, size));
  return size;
}

float read_positive(const Setting& setting, float fallback) {
  const float value = fallback > 0 ? setting.value_or(fallback) : setting.as<float>();
  if (value <= 0 || !std::isfinite(value)) setting.reject(fmt::format("must be above 0, not {}", value));
  return value;
}

}  // namespace nybble
