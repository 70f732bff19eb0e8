#include "checkpoint/dialects/skip_list.h"

#include <algorithm>
#include <set>

namespace nybble {
namespace {

std::string without_outer_dots(std::string_view text) {
  while (text.starts_with('.')) text.remove_prefix(1);
  while (text.ends_with('.')) text.remove_suffix(1);
  return std::string(text);
}

std::string stem_of(std::string_view glob) {
  if (const size_t wild = glob.find_first_of("*?["); wild != std::string_view::npos) {
    const size_t dot = glob.rfind('.', wild);
    glob = glob.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  return without_outer_dots(glob);
}

// The longest run of a glob that has no wildcard, less its outer dots, which may stand for the ends of a name.
std::string literal_of(std::string_view glob) {
  std::string_view longest;
  glob = glob.substr(0, glob.find('['));
  while (!glob.empty()) {
    const std::string_view run = glob.substr(0, glob.find_first_of("*?"));
    if (run.size() > longest.size()) longest = run;
    glob.remove_prefix(std::min(run.size() + 1, glob.size()));
  }
  return without_outer_dots(longest);
}

bool is_class_name(const std::string& text) {
  return !text.empty() && text[0] >= 'A' && text[0] <= 'Z' && text.find('.') == std::string::npos;
}

}  // namespace

void SkipList::add(const Setting& list, Syntax syntax) {
  for (std::string& text : read_names(list)) {
    if (syntax == Syntax::kSearch) {
      add(text, NameRegex(".*?(?:" + text + ")", list));
    } else if (syntax == Syntax::kTargets && text.starts_with("re:")) {
      add(text, NameRegex(text.substr(3), list));
    } else if (syntax == Syntax::kTargets && is_class_name(text)) {
      has_all_linears_ |= text == "Linear";
    } else {
      add(std::move(text), syntax);
    }
  }
}

void SkipList::add(std::string text, Syntax syntax) {
  by_stem_[stem_of(text)].push_back(entries_.size());
  std::string literal = literal_of(text);
  entries_.push_back({std::move(text), syntax, std::nullopt, std::move(literal)});
}

void SkipList::add(std::string text, NameRegex pattern) {
  by_stem_[""].push_back(entries_.size());
  entries_.push_back({std::move(text), Syntax::kSearch, std::move(pattern)});
}

bool SkipList::Entry::matches(const std::string& name) const {
  if (pattern) return pattern->matches(name);
  if (syntax == Syntax::kTargets) return text == name;
  if (name.find(literal) == std::string::npos) return false;
  return syntax == Syntax::kGlob ? matches_glob(text, name) : matches_part(text, name);
}

void SkipList::for_each_candidate(std::string_view name, FunctionRef<void(size_t)> visit) const {
  const auto visit_stem = [&](std::string_view stem) {
    const auto found = by_stem_.lower_bound(stem);
    if (found == by_stem_.end()) return false;
    if (found->first == stem) {
      for (const size_t entry : found->second) visit(entry);
    }
    return found->first.starts_with(stem);
  };
  const auto end_of_part = [&](size_t from) { return std::min(name.find('.', from), name.size()); };
  visit_stem("");
  for (size_t begin = 0; begin < name.size(); begin = end_of_part(begin) + 1) {
    // A run of parts grows for as long as some stem starts with it.
    size_t end = end_of_part(begin);
    while (visit_stem(name.substr(begin, end - begin)) && end < name.size()) end = end_of_part(end + 1);
  }
}

bool SkipList::matches(const std::string& module) const {
  bool found = has_all_linears_;
  for_each_candidate(module, [&](size_t entry) { found = found || entries_[entry].matches(module); });
  return found;
}

std::vector<std::string> SkipList::unmatched(const std::vector<std::string>& names) const {
  std::vector<bool> matched(entries_.size());
  size_t left = entries_.size();
  for (size_t i = 0; i < names.size() && left > 0; ++i) {
    for_each_candidate(names[i], [&](size_t entry) {
      if (matched[entry] || !entries_[entry].matches(names[i])) return;
      matched[entry] = true;
      --left;
    });
  }
  std::vector<std::string> texts;
  std::set<std::string_view> seen;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!matched[i] && seen.insert(entries_[i].text).second) texts.push_back(entries_[i].text);
  }
  return texts;
}

}  // namespace nybble
