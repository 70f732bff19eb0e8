#include "checkpoint/dialects/dialect.h"

#include <fmt/core.h>
#include <fnmatch.h>

namespace nybble {

std::unique_ptr<Dialect> open_dialect(const Setting& quantization) {
  if (quantization.entries().empty()) return nullptr;
  const Setting method = quantization["quant_method"];
  const std::string name = method.keyword();
  if (name == "awq" || name == "awq_marlin" || name == "auto_awq") return open_awq(quantization);
  if (name == "quark") return open_quark(quantization);
  method.reject(
      fmt::format("is '{}', an unknown quantization method; awq and quark are supported", method.as<std::string>()));
}

std::vector<std::string> read_names(const Setting& list) {
  std::vector<std::string> names;
  for (const Setting& item : list.items()) names.push_back(item.as<std::string>());
  return names;
}

bool matches_glob(const std::string& pattern, const std::string& module) {
  return ::fnmatch(pattern.c_str(), module.c_str(), FNM_NOESCAPE) == 0;
}

bool matches_part(const std::string& pattern, const std::string& module) {
  const size_t first = pattern.find_first_not_of('.');
  if (first == std::string::npos) return false;
  const std::string parts = pattern.substr(first, pattern.find_last_not_of('.') + 1 - first);
  return matches_glob("*." + parts + ".*", "." + module + ".");
}

}  // namespace nybble
