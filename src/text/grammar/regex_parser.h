#pragma once

// Parses a regular expression into a tree, of which regex.cpp makes an automaton.

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace nybble {

// Inclusive ranges, apart and in order.
using CharacterSet = std::vector<std::pair<char32_t, char32_t>>;

struct Regex {
  enum class Kind { kCharacter, kSequence, kAlternatives, kRepeat, kTextStart, kAhead, kNotAhead };
  Kind kind = Kind::kSequence;
  std::vector<Regex> parts;
  CharacterSet characters;  // kCharacter
  int32_t least = 0;        // kRepeat
  int32_t most = 0;
};

enum class RegexMatch { kAnywhere, kWhole };

// The whole texts in which an ECMAScript pattern finds such a match. Knows classes, Unicode's general categories,
// groups, alternatives, quantifiers, anchors, look-aheads and the flags i and s; anything else is an error. The one
// part of a look-ahead describes the whole rest of the text.
Regex parse_regex(std::string_view pattern, RegexMatch match);

}  // namespace nybble
