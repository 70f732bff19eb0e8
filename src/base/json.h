#pragma once

// JSON parsing, and Setting, a typed view of a value whose errors name the file and the key. Configs and requests are
// read through it. Json is only declared here, which keeps builds short; json_value.h defines it.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nybble {

template <typename Key, typename Value, typename... Unused>
class JsonObject;

// Objects keep their keys in order, and find one in logarithmic time.
using Json = nlohmann::basic_json<JsonObject>;

// `origin` names the text in errors. Nesting is bounded, since copying or printing a value recurses.
Json parse_json(std::string_view text, std::string_view origin);

// A value in a settings file such as config.json, which knows where it stands so that errors can name it.
// Null and absent are the same, and every key of an absent value is absent.
class Setting {
 public:
  Setting() = default;
  Setting(Json document, std::string origin);
  static Setting parse(std::string_view text, std::string origin);
  static Setting load(const std::filesystem::path& path);
  static Setting load_if_present(const std::filesystem::path& path);

  explicit operator bool() const { return value_ != nullptr; }
  Setting operator[](std::string_view key) const;
  // This value if present, or else the other: for keys that were renamed.
  Setting operator|(const Setting& other) const { return *this || !other ? *this : other; }

  // This object, with any key that it lacks looked up in the other.
  Setting over(const Setting& defaults) const;

  // T is bool, int, int64_t, float, double or std::string. A wrong type is an error.
  template <typename T>
  T as() const;
  template <typename T>
  T value_or(T fallback) const {
    return *this ? as<T>() : std::move(fallback);
  }
  template <typename T>
  std::optional<T> optional() const {
    return *this ? std::optional<T>(as<T>()) : std::nullopt;
  }
  // A name out of a fixed set, in lower case.
  std::string keyword(std::string_view fallback = "") const;

  bool is_string() const;
  bool is_object() const;
  bool is_array() const;
  // A list's items that are not null. Any other value counts as a list of itself.
  std::vector<Setting> items() const;
  // An object's entries that are not null, in file order.
  std::vector<std::pair<std::string, Setting>> entries() const;
  // The raw value; null if absent.
  const Json& json() const;

  // Throws "FILE: KEY PROBLEM".
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  Setting child(const Json* value, std::string path) const;

  std::shared_ptr<const Json> value_;  // shares ownership of the whole document
  std::shared_ptr<const Setting> defaults_;
  std::string origin_;
  std::string path_;
};

}  // namespace nybble
