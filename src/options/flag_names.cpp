#include "options/flag_names.h"

#include <algorithm>
#include <cctype>

#include "base/strings.h"
#include "options/usage_error.h"
#include "options/vllm_flags.h"

namespace nybble::options {
namespace {

using Spelling = FlagNames::Spelling;

void add_spellings(const Flag& flag, std::vector<Spelling>& spellings) {
  spellings.push_back({flag.name, &flag});
  if (flag.arity != Arity::kSwitch) return;
  const auto add_opposite = [&](std::string_view start, const std::string& opposite) {
    if (flag.name.starts_with(start)) spellings.push_back({opposite + flag.name.substr(start.size()), &flag, true});
  };
  add_opposite("--", "--no-");
  add_opposite("--enable-", "--disable-");
  add_opposite("--disable-", "--enable-");
}

std::optional<Spelling> find_exact(const std::vector<Spelling>& spellings, std::string_view name) {
  const auto found = std::ranges::find(spellings, name, &Spelling::text);
  return found == spellings.end() ? std::nullopt : std::optional(*found);
}

std::optional<Spelling> find_by_prefix(const std::vector<Spelling>& spellings, std::string_view prefix) {
  std::vector<std::string> candidates;
  for (const Spelling& spelling : spellings) {
    if (spelling.text.starts_with(prefix)) candidates.push_back(spelling.text);
  }
  if (candidates.empty()) return std::nullopt;
  if (candidates.size() == 1) return find_exact(spellings, candidates.front());

  constexpr size_t kMaxNamed = 8;
  std::ranges::sort(candidates);
  const size_t unnamed = candidates.size() - std::min(candidates.size(), kMaxNamed);
  candidates.resize(candidates.size() - unnamed);
  fail_usage("{} is ambiguous: it could be {}{}", prefix, join(candidates),
             unnamed > 0 ? fmt::format(" or {} more", unnamed) : "");
}

}  // namespace

FlagNames::FlagNames(const std::vector<Flag>& declared) {
  for (const Flag& flag : vllm_flags()) add_spellings(flag, vllm_);
  for (const auto& [alias, name] : vllm_flag_aliases()) {
    vllm_.push_back({std::string(alias), find_exact(vllm_, name).value().flag});
  }
  for (const Flag& flag : declared) {
    if (!find_exact(vllm_, flag.name)) add_spellings(flag, others_);
  }
  for (const Flag& flag : retired_vllm_flags()) add_spellings(flag, others_);
}

std::optional<Spelling> FlagNames::find(std::string name) const {
  std::ranges::replace(name, '_', '-');
  if (auto found = find_exact(vllm_, name)) return found;
  if (auto found = find_exact(others_, name)) return found;
  if (!name.starts_with("--") || name == "--") return std::nullopt;
  if (auto found = find_by_prefix(vllm_, name)) return found;
  return find_by_prefix(others_, name);
}

std::string printable_name(std::string_view word) {
  const auto is_in_names = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_'; };
  return {word.begin(), std::ranges::find_if_not(word, is_in_names)};
}

}  // namespace nybble::options
