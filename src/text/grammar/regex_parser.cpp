#include "text/grammar/regex_parser.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <optional>

#include "text/grammar/automaton.h"

namespace nybble {
namespace {

using enum Regex::Kind;

constexpr int kMaxGroupDepth = 32;
constexpr int kMaxCategories = 64;  // each has up to some hundred ranges
constexpr int kMaxFoldedLetters = 1 << 20;
constexpr int32_t kMaxRepeats = 10'000;

CharacterSet only(char32_t character) { return {{character, character}}; }

CharacterSet complement(const CharacterSet& set) {
  CharacterSet others;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (next < first) others.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) others.emplace_back(next, kLastCharacter);
  return others;
}

CharacterSet without_overlaps(CharacterSet ranges) {
  std::ranges::sort(ranges);
  return complement(complement(ranges));
}

// Not ranges, but each letter with one of its other cases. In order.
const CharacterSet& case_pairs() {
  static const CharacterSet kPairs = [] {
    constexpr utf8proc_int32_t kEndOfLetters = 0x20000;
    CharacterSet pairs;
    for (utf8proc_int32_t letter = 0; letter < kEndOfLetters; ++letter) {
      const utf8proc_int32_t lower = utf8proc_tolower(letter);
      if (lower == letter) continue;
      pairs.emplace_back(letter, lower);
      pairs.emplace_back(lower, letter);
    }
    std::ranges::sort(pairs);
    return pairs;
  }();
  return kPairs;
}

CharacterSet digits() { return {{'0', '9'}}; }
CharacterSet word_characters() { return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}; }
CharacterSet line_ends() { return {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}; }
CharacterSet spaces() {
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
}

Regex one_of(CharacterSet set) { return {.kind = kCharacter, .characters = std::move(set)}; }

Regex repeat(Regex part, int32_t least, int32_t most) {
  Regex repeated = {.kind = kRepeat, .least = least, .most = most};
  repeated.parts.push_back(std::move(part));
  return repeated;
}

Regex any_text() { return repeat(one_of(complement({})), 0, kUnbounded); }

Regex around(Regex::Kind kind, Regex part) {
  Regex whole = {kind};
  whole.parts.push_back(std::move(part));
  return whole;
}

Regex text_end() { return around(kAhead, {}); }
bool is_text_end(const Regex& regex) { return regex.kind == kAhead && regex.parts.front().parts.empty(); }

// By its one or two letters. Empty for any other name.
CharacterSet general_category(std::string_view name) {
  static const std::map<std::string_view, CharacterSet> kCategories = [] {
    std::map<std::string_view, CharacterSet> sets;
    for (char32_t first = 0, last = 0; first <= kLastCharacter; first = ++last) {
      while (last < kLastCharacter && utf8proc_category(last + 1) == utf8proc_category(first)) ++last;
      const std::string_view letters = utf8proc_category_string(first);
      for (CharacterSet* set : {&sets[letters], &sets[letters.substr(0, 1)]}) {
        if (set->empty() || set->back().second + 1 != first) set->emplace_back(first, last);
        set->back().second = last;
      }
    }
    return sets;
  }();
  const auto found = kCategories.find(name);
  return found == kCategories.end() ? CharacterSet() : found->second;
}

class Parser {
 public:
  explicit Parser(std::u32string_view pattern) : rest_(pattern) {}

  Regex whole(RegexMatch match) {
    Regex all = {kAlternatives};
    do {
      Regex& branch = all.parts.emplace_back();
      if (!take(U"^") && match == RegexMatch::kAnywhere) branch.parts.push_back(any_text());
      // The usual anchors cost nothing this way.
      std::vector<Regex>& parts = branch.parts.emplace_back(sequence(0)).parts;
      if (!parts.empty() && is_text_end(parts.back())) {
        parts.pop_back();
      } else if (match == RegexMatch::kAnywhere) {
        branch.parts.push_back(any_text());
      }
    } while (take(U"|"));
    if (!rest_.empty()) fail("has a stray ')'");
    return all;
  }

 private:
  struct Flags {
    bool ignores_case = false;
    bool dot_takes_all = false;
  };

  bool take(std::u32string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  bool at_any_of(std::u32string_view set) const { return !rest_.empty() && set.find(rest_[0]) != set.npos; }

  char32_t next() {
    if (rest_.empty()) fail("ends too early");
    const char32_t character = rest_[0];
    rest_.remove_prefix(1);
    return character;
  }

  Regex sequence(int depth) {
    Regex all;
    while (!rest_.empty() && !at_any_of(U"|)")) all.parts.push_back(quantified(atom(depth)));
    return all;
  }

  Regex atom(int depth) {
    if (at_any_of(U"*+?") || at_count()) fail("has a misplaced '{}'", static_cast<char>(rest_[0]));
    if (take(U"^") || take(U"\\A")) return {kTextStart};
    if (take(U"$") || take(U"\\Z") || take(U"\\z")) return text_end();
    if (take(U"(")) return group(depth + 1);
    if (take(U"[")) return one_of(bracketed_class());
    if (take(U".")) return one_of(complement(flags_.dot_takes_all ? CharacterSet() : line_ends()));
    return one_of(in_any_case(character_or_escape()));
  }

  Regex group(int depth) {
    if (depth > kMaxGroupDepth) fail("nests more than {} groups", kMaxGroupDepth);
    const Flags outer = flags_;
    const bool looks_behind = rest_.starts_with(U"?<=") || rest_.starts_with(U"?<!");
    const Regex::Kind kind = take(U"?=") ? kAhead : take(U"?!") ? kNotAhead : kAlternatives;
    if (!looks_behind && (take(U"?<") || take(U"?P<"))) {
      while (!take(U">")) next();
    } else if (take(U"?")) {
      for (; at_any_of(U"isu"); next()) {
        flags_.ignores_case = flags_.ignores_case || at_any_of(U"i");
        flags_.dot_takes_all = flags_.dot_takes_all || at_any_of(U"s");
      }
      // These flags hold for the rest of the group around them.
      if (take(U")")) return {};
      if (!take(U":")) fail("has a look-behind or a flag other than i and s, which is not supported");
    }
    Regex all = {kAlternatives};
    do {
      all.parts.push_back(sequence(depth));
    } while (take(U"|"));
    if (!take(U")")) fail("has a group that is not closed");
    flags_ = outer;
    if (kind == kAlternatives) return all;
    Regex rest = around(kSequence, std::move(all));
    rest.parts.push_back(any_text());
    return around(kind, std::move(rest));
  }

  // Any other brace is itself. Dialects disagree on {,n}, so that is an error.
  bool at_count() const {
    return rest_.size() > 1 && rest_[0] == '{' && std::u32string_view(U"0123456789,").find(rest_[1]) != rest_.npos;
  }

  Regex quantified(Regex part) {
    int32_t least = 0;
    int32_t most = kUnbounded;
    if (take(U"+")) {
      least = 1;
    } else if (take(U"?")) {
      most = 1;
    } else if (at_count() && take(U"{")) {
      least = count().value_or(-1);
      most = take(U",") ? count().value_or(kUnbounded) : least;
      if (!take(U"}") || least < 0 || most < least) fail("has a bad count in braces");
    } else if (!take(U"*")) {
      return part;
    }
    take(U"?");  // A lazy quantifier matches the same texts.
    return repeat(std::move(part), least, most);
  }

  std::optional<int32_t> count() {
    std::optional<int32_t> value;
    while (at_any_of(U"0123456789")) {
      value = value.value_or(0) * 10 + (next() - '0');
      if (*value > kMaxRepeats) fail("has a count above {}", kMaxRepeats);
    }
    return value;
  }

  CharacterSet bracketed_class() {
    const auto is_single = [](const CharacterSet& set) { return set == only(set[0].first); };
    const bool negated = take(U"^");
    CharacterSet all;
    do {
      if (rest_.starts_with(U"[:")) fail("has a POSIX class, which is not supported");
      CharacterSet item = character_or_escape();
      if (is_single(item) && !rest_.starts_with(U"-]") && take(U"-")) {
        const CharacterSet end = character_or_escape();
        if (!is_single(end) || end < item) fail("has a bad range in a class");
        item[0].second = end[0].second;
      }
      all.insert(all.end(), item.begin(), item.end());
    } while (!take(U"]"));
    all = in_any_case(without_overlaps(std::move(all)));
    return negated ? complement(all) : all;
  }

  CharacterSet in_any_case(CharacterSet set) {
    if (!flags_.ignores_case) return set;
    const CharacterSet& pairs = case_pairs();
    for (const auto& [first, last] : CharacterSet(set)) {
      for (auto pair = std::ranges::lower_bound(pairs, first, {}, &CharacterSet::value_type::first);
           pair != pairs.end() && pair->first <= last; ++pair) {
        if (++folded_letters_ > kMaxFoldedLetters) fail("has too many large classes for the flag i");
        set.emplace_back(pair->second, pair->second);
      }
    }
    return without_overlaps(std::move(set));
  }

  CharacterSet character_or_escape() {
    if (!take(U"\\")) return only(next());
    const char32_t letter = next();
    if (letter == 'd' || letter == 'D') return letter == 'd' ? digits() : complement(digits());
    if (letter == 'w' || letter == 'W') return letter == 'w' ? word_characters() : complement(word_characters());
    if (letter == 's' || letter == 'S') return letter == 's' ? spaces() : complement(spaces());
    if (letter == 'p' || letter == 'P') return letter == 'p' ? category() : complement(category());
    if (const size_t kind = std::u32string_view(U"xuU").find(letter); kind != rest_.npos)
      return only(hexadecimal(2 << kind));
    if (const size_t index = std::u32string_view(U"tnvfr").find(letter); index != rest_.npos) return only('\t' + index);
    if (letter < 0x80 && std::isalnum(letter)) fail("has \\{}, which is not supported", static_cast<char>(letter));
    return only(letter);
  }

  CharacterSet category() {
    if (++categories_ > kMaxCategories) fail("has \\p more than {} times", kMaxCategories);
    std::string name;
    const bool has_braces = take(U"{");
    do {
      name += static_cast<char>(std::min<char32_t>(next(), 0x7F));
    } while (has_braces && !take(U"}"));
    CharacterSet set = general_category(name);
    if (set.empty()) fail("has a \\p that is no general category, such as L or Nd");
    return set;
  }

  char32_t hexadecimal(int length) {
    std::string text;
    while (text.size() < length && at_any_of(U"0123456789abcdefABCDEF")) text += static_cast<char>(next());
    if (text.size() < length || std::stoul(text, nullptr, 16) > kLastCharacter) fail("has a bad hexadecimal escape");
    return std::stoi(text, nullptr, 16);
  }

  std::u32string_view rest_;
  int categories_ = 0;
  int folded_letters_ = 0;
  Flags flags_;
};

}  // namespace

Regex parse_regex(std::string_view pattern, RegexMatch match) { return Parser(characters_of(pattern)).whole(match); }

}  // namespace nybble
