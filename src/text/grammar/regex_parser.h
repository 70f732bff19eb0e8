#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace nybble {

// Inclusive ranges, in order of their starts.
using CharacterSet = std::vector<std::pair<char32_t, char32_t>>;

struct Regex {
  enum class Kind { kCharacter, kSequence, kAlternatives, kRepeat };
  Kind kind = Kind::kSequence;
  std::vector<Regex> parts;
  CharacterSet characters;  // kCharacter
  int32_t least = 0;        // kRepeat
  int32_t most = 0;
};

// The whole texts in which an ECMAScript pattern finds a match. Knows classes, groups, alternatives, quantifiers, and
// anchors at the ends of the outermost alternatives; anything else is an error.
Regex parse_regex(std::string_view pattern);

}  // namespace nybble
