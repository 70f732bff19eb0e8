#include <fmt/core.h>

#include "backends/registry/registry.h"
#include "base/json_value.h"
#include "base/strings.h"
#include "cli/commands.h"

namespace nybble::cli {
namespace {

// What the kernels make use of.
std::vector<std::string> features_of(const Platform& platform) {
  std::vector<std::string> features;
  if (!platform.simd.empty()) features.push_back(platform.simd);
  if (platform.compute_capability > 0) features.push_back(fmt::format("sm_{}", platform.compute_capability));
  if (platform.extensions.sub_groups) features.emplace_back("sub-groups");
  if (platform.extensions.halves) features.emplace_back("half arithmetic");
  if (platform.extensions.integer_dots) features.emplace_back("integer dot products");
  return features;
}

std::string describe(const FoundDevice& device) {
  const Platform& platform = device.platform;
  if (platform.name.empty()) return "none: " + device.problem.value();
  const std::string name =
      platform.driver.empty() ? platform.name : fmt::format("{} ({})", platform.name, platform.driver);
  if (device.problem) return fmt::format("{} cannot be used: {}", name, *device.problem);
  std::vector<std::string> facts = features_of(platform);
  facts.insert(facts.begin(), {name, format_bytes(platform.memory_bytes)});
  if (platform.devices > 1) facts.push_back(fmt::format("one of {}", platform.devices));
  return join(facts);
}

Json to_json(const FoundDevice& device) {
  const Platform& platform = device.platform;
  const auto text = [](const std::string& value) { return value.empty() ? Json() : Json(value); };
  const auto bytes = [](uint64_t value) { return value == 0 ? Json() : Json(value); };
  return {{"device", device.flag},
          {"name", text(platform.name)},
          {"driver", text(platform.driver)},
          {"memory", bytes(platform.memory_bytes)},
          {"largest_buffer", bytes(platform.largest_buffer)},
          {"features", features_of(platform)},
          {"problem", text(device.problem.value_or(""))}};
}

}  // namespace

void devices(const DevicesOptions& options) {
  Json list = Json::array();
  std::string table;
  for (const FoundDevice& device : find_devices()) {
    list.push_back(to_json(device));
    table += fmt::format("{:<10}{}\n", device.flag, describe(device));
  }
  const std::string chosen = detect_platform("auto").name;
  const Json report = {{"devices", list}, {"auto", chosen}};
  print(options.json ? report.dump() + "\n" : fmt::format("{}{:<10}{}\n", table, "auto", chosen));
}

}  // namespace nybble::cli
