#include "checkpoint/config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json_value.h"
#include "base/strings.h"
#include "checkpoint/overrides.h"

namespace nybble {

Setting load_config(const std::filesystem::path& folder, const std::string& overrides) {
  const std::string path = folder / "config.json";
  Setting stored = Setting::load(path);
  if (!stored.is_object()) fail("{} must hold a JSON object", path);
  if (overrides.empty()) return stored;
  Json changes = parse_json(overrides, "--hf-overrides");
  if (!changes.is_object()) fail("--hf-overrides must be a JSON object");
  Json config = stored.json();
  apply_overrides(config, std::move(changes));
  return {std::move(config), path};
}

Setting text_config(const Setting& config) {
  return config["thinker_config"]["text_config"] | config["text_config"] | config["transformer_layer_config"] | config;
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

bool is_one_of(const Setting& setting, const std::vector<std::string>& these, const std::vector<std::string>& others) {
  const std::string keyword = setting.keyword();
  if (std::ranges::count(these, keyword) > 0) return true;
  if (std::ranges::count(others, keyword) > 0) return false;
  setting.reject(
      fmt::format("is '{}', not one of {}{}{}", keyword, join(these), others.empty() ? "" : ", ", join(others)));
}

void require_keyword(const Setting& setting, const std::string& only) {
  if (setting.keyword(only) != only)
    setting.reject(fmt::format("is '{}'; only {} is supported", setting.keyword(), only));
}

}  // namespace nybble
