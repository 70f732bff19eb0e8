#include "checkpoint/dialects/names.h"

#include <fnmatch.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace nybble {

std::vector<std::string> read_names(const Setting& list) {
  std::vector<std::string> names;
  for (const Setting& item : list.items()) names.push_back(item.as<std::string>());
  return names;
}

std::string name_in_memory(const std::string& module) {
  constexpr std::string_view kBody = "language_model.model.";
  if (module == "language_model.lm_head") return "lm_head";
  return module.starts_with(kBody) ? "model.language_model." + module.substr(kBody.size()) : module;
}

std::string other_name(const std::string& module) {
  constexpr auto kEndings = std::to_array<std::pair<std::string_view, std::string_view>>({
      {".w1", ".gate_proj"},
      {".w3", ".up_proj"},
      {".w2", ".down_proj"},
      {".gate_proj", ".w1"},
      {".up_proj", ".w3"},
      {".down_proj", ".w2"},
      {".attn.wq_a", ".attn.fused_wqa_wkv"},
      {".attn.wkv", ".attn.fused_wqa_wkv"},
  });
  // MiniMax numbers only its routed experts' layers, so a pattern for those must not take in the others.
  if (module.ends_with("_proj") && !is_routed_expert(module)) return module;
  for (const auto& [own, other] : kEndings) {
    if (module.ends_with(own)) return module.substr(0, module.size() - own.size()).append(other);
  }
  return module;
}

bool is_routed_expert(const std::string& module) { return module.find(".experts.") != std::string::npos; }

bool is_embedding_table(const std::string& module) { return module.ends_with("embed_tokens"); }

bool matches_glob(const std::string& pattern, const std::string& module) {
  return ::fnmatch(pattern.c_str(), module.c_str(), FNM_NOESCAPE) == 0;
}

bool matches_any_glob(const std::vector<std::string>& patterns, const std::string& module) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches_glob(pattern, module); });
}

bool matches_part(const std::string& pattern, const std::string& module) {
  const size_t first = pattern.find_first_not_of('.');
  if (first == std::string::npos) return false;
  const std::string parts = pattern.substr(first, pattern.find_last_not_of('.') + 1 - first);
  return matches_glob("*." + parts + ".*", "." + module + ".");
}

bool matches_any_part(const std::vector<std::string>& patterns, const std::string& module) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches_part(pattern, module); });
}

NameRegex::NameRegex(const std::string& pattern, const Setting& where) : pattern_(pattern) {
  int error = 0;
  size_t offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_ANCHORED, &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) where.reject(fmt::format("holds '{}', which is not a regular expression", pattern));
}

bool NameRegex::matches(const std::string& module) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(pcre2_match_data_create(1, nullptr),
                                                                                 pcre2_match_data_free);
  const int result = pcre2_match(static_cast<pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                 module.size(), 0, 0, data.get(), nullptr);
  if (result < PCRE2_ERROR_NOMATCH)
    fail("the config's pattern '{}' is too costly to match against {}", pattern_, module);
  return result >= 0;
}

}  // namespace nybble
