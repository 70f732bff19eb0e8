#include "server/replicas/merged_metrics.h"

#include <fmt/core.h>

#include <map>
#include <sstream>

namespace nybble::server {

std::string merge_metrics(const std::vector<std::string>& texts) {
  constexpr std::string_view kOwnLabel = R"({engine="0")";
  struct Family {
    std::string type;
    std::string samples;
  };
  std::map<std::string, Family> families;  // by their line of help
  for (size_t engine = 0; engine < texts.size(); ++engine) {
    std::istringstream lines(texts[engine]);
    std::string help;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("# HELP")) {
        help = line;
      } else if (line.starts_with("# TYPE")) {
        families[help].type = line;
      } else if (const size_t label = line.find(kOwnLabel); label != std::string::npos) {
        families[help].samples += line.replace(label, kOwnLabel.size(), fmt::format(R"({{engine="{}")", engine)) + "\n";
      }
    }
  }
  std::string merged;
  for (const auto& [help, family] : families) merged += fmt::format("{}\n{}\n{}", help, family.type, family.samples);
  return merged;
}

}  // namespace nybble::server
