#include "text/grammar/regex_parser.h"

#include <algorithm>
#include <optional>

#include "text/grammar/automaton.h"

namespace nybble {
namespace {

using enum Regex::Kind;

constexpr int kMaxGroupDepth = 32;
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

class Parser {
 public:
  explicit Parser(std::u32string_view pattern) : rest_(pattern) {}

  Regex whole() {
    Regex all = {kAlternatives};
    do {
      Regex& branch = all.parts.emplace_back();
      if (!take(U"^")) branch.parts.push_back(any_text());
      branch.parts.push_back(sequence(0));
      if (!take(U"$")) branch.parts.push_back(any_text());
    } while (take(U"|"));
    if (!rest_.empty()) fail("has a stray ')', or a '$' before its end");
    return all;
  }

 private:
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
    while (!rest_.empty() && !at_any_of(U"|)$")) all.parts.push_back(quantified(atom(depth)));
    return all;
  }

  Regex atom(int depth) {
    if (at_any_of(U"*+?{^")) fail("has a misplaced '{}'", static_cast<char>(rest_[0]));
    if (take(U"(")) return group(depth + 1);
    if (take(U"[")) return one_of(bracketed_class());
    if (take(U".")) return one_of(complement(line_ends()));
    return one_of(character_or_escape());
  }

  Regex group(int depth) {
    if (depth > kMaxGroupDepth) fail("nests more than {} groups", kMaxGroupDepth);
    const bool looks_behind = rest_.starts_with(U"?<=") || rest_.starts_with(U"?<!");
    if (!looks_behind && (take(U"?<") || take(U"?P<"))) {
      while (!take(U">")) next();
    } else if (!take(U"?:") && at_any_of(U"?")) {
      fail("has a lookaround or a flag, which is not supported");
    }
    Regex all = {kAlternatives};
    do {
      all.parts.push_back(sequence(depth));
    } while (take(U"|"));
    if (!take(U")")) fail("has a group that is not closed, or a '$' inside one");
    return all;
  }

  Regex quantified(Regex part) {
    int32_t least = 0;
    int32_t most = kUnbounded;
    if (take(U"+")) {
      least = 1;
    } else if (take(U"?")) {
      most = 1;
    } else if (take(U"{")) {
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
    std::ranges::sort(all);
    return negated ? complement(all) : all;
  }

  CharacterSet character_or_escape() {
    if (!take(U"\\")) return only(next());
    const char32_t letter = next();
    if (letter == 'd' || letter == 'D') return letter == 'd' ? digits() : complement(digits());
    if (letter == 'w' || letter == 'W') return letter == 'w' ? word_characters() : complement(word_characters());
    if (letter == 's' || letter == 'S') return letter == 's' ? spaces() : complement(spaces());
    if (letter == 'x' || letter == 'u') return only(hexadecimal(letter == 'x' ? 2 : 4));
    if (const size_t index = std::u32string_view(U"tnvfr").find(letter); index != rest_.npos) return only('\t' + index);
    if (letter < 0x80 && std::isalnum(letter)) fail("has \\{}, which is not supported", static_cast<char>(letter));
    return only(letter);
  }

  char32_t hexadecimal(int length) {
    std::string text;
    while (text.size() < length && at_any_of(U"0123456789abcdefABCDEF")) text += static_cast<char>(next());
    if (text.size() < length) fail("has a bad hexadecimal escape");
    return std::stoi(text, nullptr, 16);
  }

  std::u32string_view rest_;
};

}  // namespace

Regex parse_regex(std::string_view pattern) { return Parser(characters_of(pattern)).whole(); }

}  // namespace nybble
