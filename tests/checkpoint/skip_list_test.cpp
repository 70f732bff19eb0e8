#include "checkpoint/dialects/skip_list.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace nybble {
namespace {

std::string random_dotted_name(std::mt19937& random, int max_parts, bool wild) {
  constexpr std::array kParts = {"a", "ab", "a_b", "1", "10", "", "*", "a*", "?", "[ab]"};
  std::string name;
  for (int left = 1 + random() % max_parts; left > 0; --left)
    name += std::string(kParts.at(random() % (wild ? kParts.size() : 5))) + (left > 1 ? "." : "");
  return name;
}

TEST(SkipList, ItsIndexFindsWhatTryingEveryEntryFinds) {
  std::mt19937 random(7);
  for (int round = 0; round < 400; ++round) {
    const bool by_parts = round % 2 == 0;
    const auto matches = by_parts ? matches_part : matches_glob;
    SkipList list;
    std::vector<std::string> entries;
    std::vector<std::string> names;
    for (int i = 0; i < 6; ++i) {
      names.push_back(random_dotted_name(random, 5, false));
      const std::string entry = random_dotted_name(random, 3, true);
      if (std::ranges::count(entries, entry) == 0) entries.push_back(entry);
      list.add(entry, by_parts ? SkipList::Syntax::kParts : SkipList::Syntax::kGlob);
    }
    for (const std::string& name : names) {
      const auto takes = [&](const std::string& entry) { return matches(entry, name); };
      ASSERT_EQ(list.matches(name), std::ranges::any_of(entries, takes)) << name;
    }
    std::erase_if(entries, [&](const std::string& entry) {
      return std::ranges::any_of(names, [&](const std::string& name) { return matches(entry, name); });
    });
    ASSERT_EQ(list.unmatched(names), entries);
  }
}

}  // namespace
}  // namespace nybble
