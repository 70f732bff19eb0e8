#include "base/json.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"

namespace nybble {
namespace {

constexpr int kMaxDepth = 128;

// The parser's own depth callback makes large objects quadratic, so depth is counted in a pass of its own.
bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxDepth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

std::string excerpt(const Json& value) {
  constexpr size_t kLimit = 60;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= kLimit ? text : text.substr(0, kLimit) + "...";
}

template <typename T>
bool holds_integer(const Json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) < std::ldexp(1.0, std::numeric_limits<T>::digits);
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  if (nests_too_deeply(text)) fail("{} nests more than {} levels deep", origin, kMaxDepth);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    fail("{} is not valid JSON: {}", origin, reason.substr(reason.find("] ") + 2, 160));
  }
}

Setting::Setting(Json document, std::string origin) : origin_(std::move(origin)) {
  if (!document.is_null()) value_ = std::make_shared<const Json>(std::move(document));
}

Setting Setting::parse(std::string_view text, std::string origin) {
  Json document = parse_json(text, origin);
  return {std::move(document), std::move(origin)};
}

Setting Setting::load(const std::filesystem::path& path) { return parse(read_file(path), path.string()); }

Setting Setting::load_if_present(const std::filesystem::path& path) {
  return std::filesystem::exists(path) ? load(path) : Setting(nullptr, path.string());
}

Setting Setting::child(const Json* value, std::string path) const {
  Setting setting;
  if (value != nullptr && !value->is_null()) setting.value_ = std::shared_ptr<const Json>(value_, value);
  setting.origin_ = origin_;
  setting.path_ = std::move(path);
  return setting;
}

Setting Setting::operator[](std::string_view key) const {
  if (*this && !is_object()) reject(fmt::format("must be an object, not {}", excerpt(json())));
  const auto found = json().find(std::string(key));
  return child(found == json().end() ? nullptr : &*found, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key));
}

template <typename T>
T Setting::as() const {
  if (!*this) reject("is missing");
  const auto require = [&](bool holds, std::string_view kind) {
    if (!holds) reject(fmt::format("must be {}, not {}", kind, excerpt(*value_)));
  };
  if constexpr (std::is_same_v<T, bool>) {
    require(value_->is_boolean(), "true or false");
  } else if constexpr (std::is_integral_v<T>) {
    require(holds_integer<T>(*value_), fmt::format("a whole number of at most {} bits", sizeof(T) * 8));
  } else if constexpr (std::is_floating_point_v<T>) {
    require(value_->is_number(), "a number");
  } else {
    require(value_->is_string(), "a string");
  }
  return value_->get<T>();
}
template bool Setting::as() const;
template int Setting::as() const;
template int64_t Setting::as() const;
template float Setting::as() const;
template double Setting::as() const;
template std::string Setting::as() const;

std::string Setting::keyword(std::string_view fallback) const { return ascii_lower(value_or(std::string(fallback))); }

bool Setting::is_string() const { return json().is_string(); }
bool Setting::is_object() const { return json().is_object(); }
bool Setting::is_array() const { return json().is_array(); }

std::vector<Setting> Setting::items() const {
  if (!is_array()) return *this ? std::vector{*this} : std::vector<Setting>{};
  std::vector<Setting> items;
  for (size_t i = 0; i < value_->size(); ++i) {
    if (Setting item = child(&(*value_)[i], fmt::format("{}[{}]", path_, i))) items.push_back(std::move(item));
  }
  return items;
}

std::vector<std::pair<std::string, Setting>> Setting::entries() const {
  if (*this && !is_object()) reject(fmt::format("must be an object, not {}", excerpt(json())));
  std::vector<std::pair<std::string, Setting>> entries;
  for (const auto& [key, value] : json().items()) {
    if (!value.is_null()) entries.emplace_back(key, child(&value, path_.empty() ? key : path_ + "." + key));
  }
  return entries;
}

const Json& Setting::json() const {
  static const Json kNull;
  return *this ? *value_ : kNull;
}

void Setting::reject(std::string_view problem) const {
  fail("{}{}{} {}", origin_, path_.empty() ? "" : ": ", path_, problem);
}

}  // namespace nybble
