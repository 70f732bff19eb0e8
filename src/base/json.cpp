#include "base/json.h"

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

// Unlike the library's own builder, this bounds the nesting, and fails with an Error that names the text.
class DocumentBuilder : public nlohmann::json_sax<Json> {
 public:
  explicit DocumentBuilder(std::string_view origin) : origin_(origin), open_(1) {}

  Json take() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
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
  CheckEvery interruption_;
};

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
