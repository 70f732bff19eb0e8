#include "text/template/text_operations.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/function_ref.h"

namespace nybble::jinja {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

Text rewrite(const Text& text, FunctionRef<std::string(Character)> spell) {
  Budget::spend(text.size());
  Text result;
  for_each_character(text.view(), [&](Character c) { result.append(spell(c), text.origin(c.begin)); });
  return result;
}

Items split_at_space(const Text& text, Integer limit) {
  const std::string_view bytes = text.view();
  Items parts;
  for (size_t begin = skip_space(bytes, 0); begin < bytes.size(); --limit) {
    size_t end = limit == 0 ? bytes.size() : begin;
    while (end < bytes.size() && !is_space(character_at(bytes, end).code)) end = character_at(bytes, end).end;
    parts.emplace_back(text.part(begin, end));
    begin = skip_space(bytes, end);
  }
  return parts;
}

}  // namespace

size_t find_text(std::string_view text, std::string_view needle, size_t from) {
  const auto* found =
      static_cast<const char*>(::memmem(text.data() + from, text.size() - from, needle.data(), needle.size()));
  Budget::spend_on_bytes((found == nullptr ? text.size() : found - text.data() + needle.size()) - from);
  return found == nullptr ? kAbsent : found - text.data();
}

Text strip(const Text& text, const Value& characters, Side side) {
  if (!characters.is(Kind::kNone) && !characters.is_string()) characters.reject("the characters to strip");
  const std::string_view bytes = text.view();
  const auto goes = [&](Character c) {
    Budget::spend(1);
    if (characters.is(Kind::kNone)) return is_space(c.code);
    return find_text(characters.view(), bytes.substr(c.begin, c.end - c.begin)) != kAbsent;
  };
  size_t begin = 0;
  size_t end = bytes.size();
  while (side != Side::kRight && begin < end && goes(character_at(bytes, begin)))
    begin = character_at(bytes, begin).end;
  while (side != Side::kLeft && begin < end && goes(character_before(bytes, end)))
    end = character_before(bytes, end).begin;
  return text.part(begin, end);
}

Items split(const Text& text, const Value& separator, Integer limit) {
  if (separator.is(Kind::kNone)) return split_at_space(text, limit);
  if (separator.text().empty()) fail("cannot split at an empty separator");
  Items parts;
  for (size_t begin = 0;; --limit) {
    const size_t end = limit == 0 ? kAbsent : find_text(text.view(), separator.view(), begin);
    parts.emplace_back(text.part(begin, end));
    if (end == kAbsent) return parts;
    begin = end + separator.view().size();
  }
}

Items split_from_right(const Text& text, const Value& separator, Integer limit) {
  Items parts = split(reverse(text), separator.is(Kind::kNone) ? separator : reverse(separator.text()), limit);
  std::ranges::reverse(parts);
  for (Value& part : parts) part = reverse(part.text());
  return parts;
}

Items split_lines(const Text& text, bool keep_ends) {
  Items lines;
  size_t begin = 0;
  for_each_character(text.view(), [&](Character c) {
    if (c.begin < begin || !is_line_break(c.code)) return;
    const size_t end = text.view().substr(c.begin).starts_with("\r\n") ? c.end + 1 : c.end;
    lines.emplace_back(text.part(begin, keep_ends ? end : c.begin));
    begin = end;
  });
  if (begin < text.size()) lines.emplace_back(text.part(begin));
  return lines;
}

Text replace(const Text& text, std::string_view old, const Text& replacement, Integer limit) {
  Text result;
  size_t copied = 0;
  for (size_t from = 0; limit != 0; --limit) {
    Budget::spend(1);
    const size_t found = find_text(text.view(), old, from);
    if (found == kAbsent) break;
    result.append(text, copied, found);
    result.append(replacement);
    copied = found + old.size();
    if (copied == text.size()) break;
    from = old.empty() ? character_at(text.view(), found).end : copied;
  }
  result.append(text, copied);
  return result;
}

Text reverse(const Text& text) {
  Budget::spend(text.size());
  Text result;
  for (size_t end = text.size(); end > 0;) {
    const Character last = character_before(text.view(), end);
    result.append(text, last.begin, last.end);
    end = last.begin;
  }
  return result;
}

Text repeat(const Text& text, Integer times) {
  Text result;
  for (; times > 0 && !text.empty(); --times) {
    Budget::spend(1);
    result.append(text);
  }
  return result;
}

Text escape_html(const Text& text) {
  return rewrite(text, [](Character c) -> std::string {
    switch (c.code) {
      case '&':
        return "&amp;";
      case '<':
        return "&lt;";
      case '>':
        return "&gt;";
      case '\'':
        return "&#39;";
      case '"':
        return "&#34;";
      default:
        return to_utf8(c.code);
    }
  });
}

Text change_case(const Text& text, Case wanted) {
  return rewrite(text, [&](Character c) { return in_case(text.view(), c, wanted); });
}

Text capitalize(const Text& text) {
  return rewrite(text,
                 [&](Character c) { return in_case(text.view(), c, c.begin == 0 ? Case::kTitle : Case::kLower); });
}

Text title_as_python(const Text& text) {
  return rewrite(text, [&](Character c) {
    const bool in_word = c.begin > 0 && is_cased(character_before(text.view(), c.begin).code);
    return in_case(text.view(), c, in_word ? Case::kLower : Case::kTitle);
  });
}

Text title_as_jinja(const Text& text) {
  return rewrite(text, [&](Character c) {
    const char32_t before = c.begin == 0 ? ' ' : character_before(text.view(), c.begin).code;
    const bool starts_word = is_space(before) || std::u32string_view(U"-({[<").find(before) != kAbsent;
    return in_case(text.view(), c, starts_word ? Case::kUpper : Case::kLower);
  });
}

}  // namespace nybble::jinja
