#include "base/json.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/files.h"
#include "base/interruption.h"
#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

constexpr int kMaxDepth = 128;

// The numbers that JSON lacks. Python writes them bare, and transformers as {"__float__": "Infinity"}.
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr auto kSpecialFloats = std::to_array<std::pair<std::string_view, double>>(
    {{"Infinity", kInfinity}, {"-Infinity", -kInfinity}, {"NaN", std::numeric_limits<double>::quiet_NaN()}});

// Unlike the library's own builder, this bounds the nesting, and fails with an Error that names the text.
class DocumentBuilder : public nlohmann::json_sax<Json> {
 public:
  explicit DocumentBuilder(std::string_view origin) : origin_(origin), open_(1) {}
  // For a file that Python wrote. `stand_ins` has the value that each null of the text stands for, if any does.
  DocumentBuilder(std::string_view origin, std::vector<Json> stand_ins)
      : origin_(origin), open_(1), reads_tagged_floats_(true), stand_ins_(std::move(stand_ins)) {}

  Json take() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nulls_ < stand_ins_.size() ? stand_ins_[nulls_++] : Json()); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().values); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool key(string_t& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  // A repeated key keeps its first place and its last value, as in Python.
  bool end_object() override {
    Container closed = close();
    if (reads_tagged_floats_ && closed.keys.size() == 1 && closed.keys[0] == "__float__") {
      for (const auto& [word, value] : kSpecialFloats) {
        if (closed.values[0] == word) return add(value);
      }
    }
    Json::object_t object;
    for (size_t i = 0; i < closed.keys.size(); ++i) {
      interruption_.step();
      object[closed.keys[i]] = std::move(closed.values[i]);
    }
    return add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view reason = error.what();
    fail("{} is not valid JSON: {}", origin_, reason.substr(reason.find("] ") + 2, 160));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    interruption_.step();
    open_.back().values.push_back(std::move(value));
    return true;
  }
  bool open() {
    if (open_.size() > kMaxDepth) fail("{} nests more than {} levels deep", origin_, kMaxDepth);
    open_.emplace_back();
    return true;
  }
  Container close() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    return closed;
  }

  std::string_view origin_;
  std::vector<Container> open_;
  bool reads_tagged_floats_ = false;
  std::vector<Json> stand_ins_;
  size_t nulls_ = 0;
  CheckEvery interruption_;
};

// The library's lexer knows no Infinity or NaN. This writes null for each, and lists what all the nulls stand for.
std::string without_special_floats(std::string_view text, std::vector<Json>& stand_ins) {
  std::string plain;
  for (bool in_string = false; !text.empty();) {
    const auto* special = std::ranges::find_if(
        kSpecialFloats, [&](const auto& entry) { return !in_string && text.starts_with(entry.first); });
    if (special != kSpecialFloats.end()) {
      stand_ins.emplace_back(special->second);
      plain += fmt::format("{:{}}", "null", special->first.size());
      text.remove_prefix(special->first.size());
      continue;
    }
    if (!in_string && text.starts_with("null")) stand_ins.emplace_back();
    if (text[0] == '"') in_string = !in_string;
    const std::string_view taken = text.substr(0, text[0] == '\\' ? 2 : 1);
    plain += taken;
    text.remove_prefix(taken.size());
  }
  return plain;
}

Json parse_as_python(std::string_view text, std::string_view origin) {
  const auto parse = [&](std::string_view json, std::vector<Json> stand_ins) {
    DocumentBuilder builder(origin, std::move(stand_ins));
    Json::sax_parse(json, &builder);
    return builder.take();
  };
  // Few files have such a word outside their strings, and a tokenizer's is too long to copy for nothing.
  try {
    return parse(text, {});
  } catch (const Error&) {
    std::vector<Json> stand_ins;
    const std::string plain = without_special_floats(text, stand_ins);
    if (plain == text) throw;
    return parse(plain, std::move(stand_ins));
  }
}

std::string excerpt(const Json& value) {
  constexpr size_t kLimit = 60;
  if (value.is_number_float() && !std::isfinite(value.get<double>())) return fmt::format("{}", value.get<double>());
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
  DocumentBuilder builder(origin);
  Json::sax_parse(text, &builder);
  return builder.take();
}

Setting::Setting(Json document, std::string origin) : origin_(std::move(origin)) {
  if (!document.is_null()) value_ = std::make_shared<const Json>(std::move(document));
}

Setting Setting::parse(std::string_view text, std::string origin) {
  Json document = parse_json(text, origin);
  return {std::move(document), std::move(origin)};
}

Setting Setting::load(const std::filesystem::path& path) {
  return {parse_as_python(read_file(path), path.string()), path.string()};
}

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
  Setting own =
      child(found == json().end() ? nullptr : &*found, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key));
  return own || !defaults_ ? own : own | (*defaults_)[key];
}

Setting Setting::over(const Setting& defaults) const {
  if (!*this) return defaults;
  Setting layered = *this;
  layered.defaults_ = std::make_shared<Setting>(defaults);
  return layered;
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
    require(value_->is_number() && !std::isnan(value_->get<double>()), "a number");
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
  CheckEvery interruption;
  for (size_t i = 0; i < value_->size(); ++i) {
    interruption.step();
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
