#include "options/values.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

#include "base/json_value.h"
#include "base/strings.h"
#include "options/usage_error.h"

namespace nybble::options {
namespace {

bool is_same_value(std::string_view left, std::string_view right) {
  const std::optional<double> number = parse_number(left);
  return number ? number == parse_number(right) : ascii_lower(left) == ascii_lower(right);
}

std::vector<std::string> keys_of(const GivenFlag& given, std::string_view path) {
  constexpr size_t kMaxKeys = 32;
  std::vector<std::string> keys;
  std::istringstream stream(std::string(path.substr(1)) + '.');
  for (std::string key; std::getline(stream, key, '.');) keys.push_back(key);
  if (std::ranges::any_of(keys, &std::string::empty)) fail_usage("{} has an empty key", given.flag->name);
  if (keys.size() > kMaxKeys) fail_usage("{} nests more than {} keys", given.flag->name, kMaxKeys);
  return keys;
}

Json dotted_value(const std::string& text) {
  try {
    return parse_json(text, "the value");
  } catch (const Error&) {
    const std::optional<uint64_t> size = parse_size(text);
    return size ? Json(*size) : Json(text);
  }
}

}  // namespace

std::optional<double> parse_number(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

std::optional<uint64_t> parse_size(std::string_view text) {
  constexpr std::string_view kUnits = "kmgtKMGT";
  const size_t unit = text.empty() ? std::string_view::npos : kUnits.find(text.back());
  const bool has_unit = unit != std::string_view::npos;
  const bool is_decimal = unit < 4;
  if (has_unit) text.remove_suffix(1);
  if (text.find_first_not_of(is_decimal ? "0123456789." : "0123456789") != std::string_view::npos) return std::nullopt;

  std::optional<double> size = parse_number(text);
  if (size && has_unit) *size *= std::pow(is_decimal ? 1000.0 : 1024.0, unit % 4 + 1);
  if (!size || *size >= 0x1p53) return std::nullopt;  // past which a double skips integers
  return static_cast<uint64_t>(*size);
}

std::optional<bool> parse_truth(std::string_view text) {
  const std::string word = ascii_lower(text);
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

bool is_neutral(const GivenFlag& given) {
  const Flag& flag = *given.flag;
  if (given.values.size() != 1) return given.values.empty();
  const std::string& value = given.values.front();
  // vLLM reads these as a setting that is not set. Only the flags that are ignored may be empty.
  const bool is_unset = value.empty() || value == "None";
  if (flag.treatment == Treatment::kRefused) {
    if (flag.arity == Arity::kSwitch) return value == "false";
    if (is_unset || value == "null" || value == "{}" || value == "[]") return true;
  }
  if (flag.arity == Arity::kJsonObject) return is_unset;
  return std::ranges::any_of(flag.neutral_values, [&](const std::string& neutral) {
    return neutral == "None" ? is_unset : is_same_value(neutral, value);
  });
}

Json parse_json_flag(const GivenFlag& given) {
  const Flag& flag = *given.flag;
  const bool wants_list = flag.arity == Arity::kJsonList;
  const char* expected = wants_list ? R"(a JSON list, such as '["a", "b"]')" : R"(a JSON object, such as '{"a": 1}')";
  try {
    Json value = parse_json(given.values.front(), flag.name);
    if (wants_list ? value.is_array() : value.is_object()) return value;
  } catch (const Error&) {
    // The parser's message quotes the text, and some of these objects hold credentials.
    fail_usage("{} is not valid JSON; it takes {}", flag.name, expected);
  }
  fail_usage("{} must be {}", flag.name, expected);
}

void set_dotted_key(Json& object, const GivenFlag& given) {
  std::string_view path = given.key_path;
  const bool appends = path.ends_with('+');
  if (appends) path.remove_suffix(1);
  Json* place = &object;
  for (const std::string& key : keys_of(given, path)) {
    if (!place->is_object()) *place = Json::object();
    place = &(*place)[key];
  }
  if (!appends) {
    *place = dotted_value(given.values.front());
    return;
  }
  if (!place->is_array()) *place = Json::array();
  for (const std::string& item : split_list(given.values.front())) place->push_back(item);
}

std::string print_json(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace nybble::options
