#include "flags/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "base/files.h"
#include "base/json_value.h"
#include "base/strings.h"
#include "flags/usage_error.h"
#include "flags/values.h"

namespace nybble::flags {
namespace {

// vLLM reads YAML 1.1, which has more words for these than JSON does.
std::optional<bool> as_truth(const YAML::Node& node) {
  const std::string word = node.IsScalar() ? ascii_lower(node.Scalar()) : "";
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

Json scalar_to_json(const YAML::Node& node) {
  const bool is_unquoted = node.Tag() == "?";
  if (!is_unquoted) return node.Scalar();
  if (const std::optional<bool> truth = as_truth(node)) return *truth;
  if (int64_t integer = 0; YAML::convert<int64_t>::decode(node, integer)) return integer;
  if (const std::optional<double> number = parse_number(node.Scalar())) return *number;
  return node.Scalar();
}

// Through aliases a short file can describe a huge or endless value, hence the budget of nodes.
Json to_json(const YAML::Node& node, int& budget) {
  if (--budget < 0) fail_usage("a value is too large");
  if (node.IsScalar()) return scalar_to_json(node);
  Json value;
  if (node.IsSequence()) {
    value = Json::array();
    for (const YAML::Node& item : node) value.push_back(to_json(item, budget));
  } else if (node.IsMap()) {
    value = Json::object();
    for (const auto& entry : node) value[entry.first.Scalar()] = to_json(entry.second, budget);
  }
  return value;
}

std::string json_text(const YAML::Node& node) {
  int budget = 4096;
  return print_json(to_json(node, budget));
}

// Nothing, if the entry leaves the flag at its default.
std::optional<std::vector<std::string>> read_values(const FlagNames::Spelling& spelling, const YAML::Node& node) {
  using Values = std::vector<std::string>;
  const Flag& flag = *spelling.flag;
  const std::optional<bool> truth = as_truth(node);
  if (flag.arity == Arity::kSwitch) {
    if (!truth) fail_usage("{} must be true or false", spelling.text);
    return Values{*truth != spelling.turns_off ? "true" : "false"};
  }
  if (flag.arity == Arity::kOptional && truth) return std::nullopt;
  if (node.IsScalar()) return Values{node.Scalar()};
  if (flag.arity == Arity::kSeveral && node.IsSequence()) {
    Values values;
    for (const YAML::Node& item : node) {
      if (!item.IsScalar() && flag.treatment == Treatment::kHonoured) fail_usage("{} takes plain values", flag.name);
      values.push_back(item.IsScalar() ? item.Scalar() : json_text(item));
    }
    return values.empty() ? std::nullopt : std::optional(values);
  }
  const bool takes_json = flag.arity == Arity::kJsonObject || flag.arity == Arity::kJsonList;
  if (!takes_json && flag.treatment == Treatment::kHonoured) fail_usage("{} takes a plain value", flag.name);
  return Values{json_text(node)};
}

std::optional<GivenFlag> read_entry(const std::string& key, const YAML::Node& node, const FlagNames& names) {
  const size_t dot = std::min(key.find('.'), key.size());
  const std::optional<FlagNames::Spelling> spelling = names.find("--" + key.substr(0, dot));
  if (!spelling) fail_usage("unknown flag --{}", printable_name(key));
  const Flag* flag = spelling->flag;
  if (flag->name == "--config" || flag->name == "--help") fail_usage("{} belongs on the command line", flag->name);
  if (node.IsNull()) return std::nullopt;
  if (dot < key.size()) {
    return GivenFlag{flag, {node.IsScalar() ? node.Scalar() : json_text(node)}, key.substr(dot)};
  }
  const std::optional<std::vector<std::string>> values = read_values(*spelling, node);
  return values ? std::optional(GivenFlag{flag, *values}) : std::nullopt;
}

YAML::Node load_mapping(const std::string& path) {
  try {
    const YAML::Node document = YAML::Load(read_text_file(path));
    if (!document.IsMap() && !document.IsNull()) fail_usage("{} must hold lines such as \"port: 8000\"", path);
    return document;
  } catch (const YAML::Exception& error) {
    // The library's message can quote the file, which may hold keys.
    fail_usage("{}, line {}: not valid YAML at column {}", path, error.mark.line + 1, error.mark.column + 1);
  }
}

}  // namespace

std::vector<GivenFlag> read_config_file(const std::string& path, const FlagNames& names) {
  std::vector<GivenFlag> flags;
  for (const auto& entry : load_mapping(path)) {
    try {
      if (auto given = read_entry(entry.first.Scalar(), entry.second, names)) flags.push_back(std::move(*given));
    } catch (const UsageError& error) {
      fail_usage("{}, line {}: {}", path, entry.first.Mark().line + 1, error.what());
    }
  }
  return flags;
}

}  // namespace nybble::flags
