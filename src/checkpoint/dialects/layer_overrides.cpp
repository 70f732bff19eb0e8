#include "checkpoint/dialects/layer_overrides.h"

#include <algorithm>
#include <iterator>

namespace nybble {

LayerOverrides::LayerOverrides(const Setting& config) {
  for (const auto& [key, changes] : config["dynamic"].entries()) {
    const bool skips = key.starts_with("-:");
    const NameRegex pattern(key.substr(skips || key.starts_with("+:") ? 2 : 0), config["dynamic"]);
    overrides_.push_back({pattern, skips, skips ? Setting() : changes});
    if (skips) skipping_.add(key, pattern);
  }
  for (const Setting& group : config["modules_in_block_to_quantize"].items()) {
    for (const std::string& module : read_names(group)) only_.push_back(module);
  }
}

bool LayerOverrides::skips(const std::string& module) const {
  const Override* own = first_match(module);
  return (own != nullptr && own->skips) || (!only_.empty() && !matches_any_part(only_, module));
}

Setting LayerOverrides::changes_of(const std::string& module) const {
  const Override* own = first_match(module);
  return own == nullptr ? Setting() : own->changes;
}

std::vector<std::string> LayerOverrides::unmatched(const std::vector<std::string>& names,
                                                   const SkipList& others) const {
  std::vector<std::string> entries = others.unmatched(names);
  std::ranges::move(skipping_.unmatched(names), std::back_inserter(entries));
  return entries;
}

const LayerOverrides::Override* LayerOverrides::first_match(const std::string& module) const {
  const auto found = std::ranges::find_if(overrides_, [&](const Override& one) { return one.pattern.matches(module); });
  return found == overrides_.end() ? nullptr : &*found;
}

}  // namespace nybble
