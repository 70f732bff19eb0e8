#include "checkpoint/dialects/fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

struct Topic {
  std::string_view part;  // of a key in lower case, with an underscore at each end
  std::string_view name;
};

constexpr auto kTopics = std::to_array<Topic>({{"rotat", "a rotation"},
                                               {"_rot_", "a rotation"},
                                               {"hadamard", "a rotation"},
                                               {"quarot", "a rotation"},
                                               {"spinquant", "a rotation"},
                                               {"transform", "a transform"},
                                               {"dtype", "a data type"},
                                               {"datatype", "a data type"},
                                               {"data_type", "a data type"},
                                               {"quant_type", "a data type"},
                                               {"weight_type", "a data type"},
                                               {"algo", "an algorithm"}});

const Topic* topic_of(const std::string& key) {
  std::string name = "_" + ascii_lower(key) + "_";
  std::ranges::replace_if(name, [](char c) { return c == '-' || c == ' ' || c == '.'; }, '_');
  // As in transformers_version, this word names a library or an architecture.
  constexpr std::string_view kInnocent = "transformer";
  for (size_t at = name.find(kInnocent); at != std::string::npos; at = name.find(kInnocent, at)) name[at] = '_';
  const auto* found =
      std::ranges::find_if(kTopics, [&](const Topic& topic) { return name.find(topic.part) != std::string::npos; });
  return found == kTopics.end() ? nullptr : found;
}

}  // namespace

void refuse_unknown_keys(const Setting& object, const std::vector<std::string_view>& known) {
  for (const auto& [key, value] : object.entries()) {
    if (is_unset(value) || std::ranges::count(known, key) > 0) continue;
    if (const Topic* topic = topic_of(key))
      value.reject(fmt::format("speaks of {}, and is not supported here", topic->name));
  }
}

bool is_unset(const Setting& setting) { return setting.json().empty(); }

void refuse_if_set(const Setting& setting, std::string_view does) {
  if (!is_unset(setting) && setting.json() != false) setting.reject(fmt::format("{}, which is not supported", does));
}

void require_one_of(const Setting& setting, std::initializer_list<std::string_view> supported) {
  if (!setting) return;
  std::string name = setting.keyword();
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  if (std::ranges::count(supported, name) > 0) return;
  setting.reject(fmt::format("is '{}', which is not supported; {} {}", setting.as<std::string>(),
                             join({supported.begin(), supported.end()}), supported.size() == 1 ? "is" : "are"));
}

}  // namespace nybble
