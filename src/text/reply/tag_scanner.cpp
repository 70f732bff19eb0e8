#include "text/reply/tag_scanner.h"

#include <algorithm>
#include <utility>

namespace nybble {

std::vector<Lexeme> TagScanner::scan(std::string_view bytes) {
  std::vector<Lexeme> lexemes;
  const auto starts_with_held = [&](std::string_view tag) { return tag.starts_with(held_); };
  for (const char byte : bytes) {
    held_ += byte;
    while (!held_.empty() && std::ranges::none_of(tags_, starts_with_held)) {
      if (lexemes.empty() || lexemes.back().is_tag) lexemes.emplace_back();
      lexemes.back().bytes += held_.front();
      held_.erase(0, 1);
    }
    if (std::ranges::count(tags_, held_) > 0) lexemes.push_back({flush(), true});
  }
  return lexemes;
}

std::string TagScanner::flush() { return std::exchange(held_, {}); }

}  // namespace nybble
