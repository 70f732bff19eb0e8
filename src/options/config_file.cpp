#include "options/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>

#include "base/files.h"
#include "base/json_value.h"
#include "base/strings.h"
#include "options/usage_error.h"
#include "options/values.h"

namespace nybble::options {
namespace {

// vLLM reads YAML 1.1, which has more words for these than JSON does.
std::optional<bool> as_truth(const YAML::Node& node) {
  return node.IsScalar() && !parse_number(node.Scalar()) ? parse_truth(node.Scalar()) : std::nullopt;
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
    for (const auto& entry : node) {
      const std::string& key = entry.first.Scalar();
      const int line = entry.first.Mark().line + 1;
      if (!entry.first.IsScalar() || key == "<<") fail_usage("the key on line {} must be a plain name", line);
      if (value.contains(key)) fail_usage("the key on line {} is given twice", line);
      value[key] = to_json(entry.second, budget);
    }
  }
  return value;
}

std::string json_text(const YAML::Node& node) {
  int budget = 4096;
  return print_json(to_json(node, budget));
}

// None, if the entry leaves the flag at its default.
std::vector<std::string> read_values(const FlagNames::Spelling& spelling, const YAML::Node& node) {
  using Values = std::vector<std::string>;
  const Flag& flag = *spelling.flag;
  const std::optional<bool> truth = as_truth(node);
  if (flag.arity == Arity::kSwitch) {
    if (!truth) fail_usage("{} must be true or false", spelling.text);
    return Values{*truth != spelling.turns_off ? "true" : "false"};
  }
  if (flag.arity == Arity::kOptional && truth) return {};
  if (node.IsScalar()) return Values{node.Scalar()};
  if (flag.arity == Arity::kSeveral && node.IsSequence()) {
    Values values;
    for (const YAML::Node& item : node) {
      if (!item.IsScalar() && flag.treatment == Treatment::kHonoured) fail_usage("{} takes plain values", flag.name);
      values.push_back(item.IsScalar() ? item.Scalar() : json_text(item));
    }
    return values;
  }
  const bool takes_json = flag.arity == Arity::kJsonObject || flag.arity == Arity::kJsonList;
  if (!takes_json && flag.treatment == Treatment::kHonoured) fail_usage("{} takes a plain value", flag.name);
  return Values{json_text(node)};
}

// YAML reads a missing value as null too, but that is what a template leaves for a variable that is not set.
bool is_written_null(const YAML::Node& node, std::string_view text) {
  const std::string_view written = text.substr(std::min<size_t>(node.Mark().pos, text.size()));
  return written.starts_with('~') || ascii_lower(written.substr(0, 4)) == "null";
}

// Its values are empty if the entry leaves the flag at its default.
GivenFlag read_entry(const std::string& key, const YAML::Node& node, std::string_view text, const FlagNames& names) {
  const size_t dot = std::min(key.find('.'), key.size());
  const std::optional<FlagNames::Spelling> spelling = names.find("--" + key.substr(0, dot));
  if (!spelling) fail_usage("unknown flag --{}", printable_name(key));
  const Flag* flag = spelling->flag;
  if (flag->name == "--config" || flag->name == "--help") fail_usage("{} belongs on the command line", flag->name);
  GivenFlag given{.flag = flag, .key_path = key.substr(dot)};
  if (node.IsNull()) {
    if (flag->treatment != Treatment::kIgnored && !is_written_null(node, text))
      fail_usage("{} {}", flag->name, kEmptyValue);
  } else if (given.key_path.empty()) {
    given.values = read_values(*spelling, node);
  } else {
    given.values = {node.IsScalar() ? node.Scalar() : json_text(node)};
  }
  if (given.values.empty() && flag->name == "--api-key") fail_usage("{} {}", flag->name, kEmptyValue);
  return given;
}

YAML::Node load_mapping(const std::string& path, const std::string& text) {
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.empty()) return {};
    if (documents.size() > 1) {
      fail_usage("{}, line {}: a second YAML document starts here; remove the --- before it", path,
                 documents[1].Mark().line + 1);
    }
    if (!documents.front().IsMap()) fail_usage("{} must hold lines such as \"port: 8000\"", path);
    return documents.front();
  } catch (const YAML::Exception& error) {
    // The library's message can quote the file, which may hold keys.
    fail_usage("{}, line {}: not valid YAML at column {}", path, error.mark.line + 1, error.mark.column + 1);
  }
}

}  // namespace

std::vector<GivenFlag> read_config_file(const std::string& path, const FlagNames& names) {
  std::vector<GivenFlag> flags;
  const std::string text = read_text_file(path);
  std::map<std::string, int> lines;  // of each flag with its dotted keys, however it was spelt
  for (const auto& entry : load_mapping(path, text)) {
    const int line = entry.first.Mark().line + 1;
    try {
      GivenFlag given = read_entry(entry.first.Scalar(), entry.second, text, names);
      const auto [first, is_new] = lines.emplace(given.flag->name + given.key_path, line);
      if (!is_new) fail_usage("{} is already set on line {}", given.flag->name, first->second);
      if (!given.values.empty()) flags.push_back(std::move(given));
    } catch (const UsageError& error) {
      fail_usage("{}, line {}: {}", path, line, error.what());
    }
  }
  return flags;
}

}  // namespace nybble::options
