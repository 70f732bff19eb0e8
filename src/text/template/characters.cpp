#include "text/template/characters.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/template/budget.h"

namespace nybble::jinja {
namespace {

bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

utf8proc_ssize_t decode(std::string_view text, utf8proc_int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), text.size(), &code);
}

bool is_among(char32_t code, std::u32string_view set) { return set.find(code) != std::u32string_view::npos; }

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= first && category <= last;
}

bool is_case_ignorable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_LM || category == UTF8PROC_CATEGORY_SK ||
         is_among(code, U"'.:\u00B7\u0387\u055F\u05F4\u2018\u2019\u2024\u2027\uFE13\uFE52\uFE55\uFF07\uFF0E\uFF1A");
}

// Unicode's Final_Sigma condition.
bool ends_word(std::string_view text, Character character) {
  Character before = character;
  do {
    if (before.begin == 0) return false;
    before = character_before(text, before.begin);
  } while (is_case_ignorable(before.code));
  if (!is_cased(before.code)) return false;
  Character after = character;
  do {
    if (after.end == text.size()) return true;
    after = character_at(text, after.end);
  } while (is_case_ignorable(after.code));
  return !is_cased(after.code);
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t size = decode(text, code);
    if (size <= 0) return false;
    text.remove_prefix(size);
  }
  return true;
}

Character character_at(std::string_view text, size_t begin) {
  utf8proc_int32_t code = 0;
  const utf8proc_ssize_t size = decode(text.substr(begin), code);
  if (size <= 0) fail("a string is not valid UTF-8");
  return {static_cast<char32_t>(code), begin, begin + size};
}

Character character_before(std::string_view text, size_t end) {
  size_t begin = end - 1;
  while (begin > 0 && continues_character(text[begin])) --begin;
  return character_at(text, begin);
}

size_t count_characters(std::string_view text) {
  Budget::spend_on_bytes(text.size());
  return text.size() - std::ranges::count_if(text, continues_character);
}

std::string to_utf8(char32_t code) {
  if (code > 0x10FFFF || !utf8proc_codepoint_valid(code)) fail("U+{:04X} is not a character", uint32_t{code});
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

bool is_line_break(char32_t code) { return is_among(code, U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029"); }

bool is_space(char32_t code) {
  return is_line_break(code) || is_among(code, U"\t\x1F") || utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

bool is_printable(char32_t code) {
  return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool is_letter(char32_t code) { return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }

bool is_decimal(char32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; }

bool is_digit(char32_t code) {
  // Some of these are digits to Python (²) and some are not (½), by a property that utf8proc lacks.
  if (utf8proc_category(code) == UTF8PROC_CATEGORY_NO) fail("'isdigit' of U+{:04X} is not supported", uint32_t{code});
  return is_decimal(code);
}

bool is_cased(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT) || is_among(code, U"\u00AA\u00BA") ||
         utf8proc_tolower(code) != utf8proc_toupper(code);
}

size_t skip_space(std::string_view text, size_t begin) {
  while (begin < text.size()) {
    const Character next = character_at(text, begin);
    if (!is_space(next.code)) break;
    begin = next.end;
  }
  return begin;
}

size_t skip_space_backwards(std::string_view text, size_t end) {
  while (end > 0) {
    const Character last = character_before(text, end);
    if (!is_space(last.code)) break;
    end = last.begin;
  }
  return end;
}

std::string in_case(std::string_view text, Character character, Case wanted) {
  const char32_t code = character.code;
  if (wanted == Case::kLower) {
    if (code == U'İ') return "i\u0307";
    return to_utf8(code == U'Σ' && ends_word(text, character) ? U'ς' : utf8proc_tolower(code));
  }
  // utf8proc maps one character to one. The letters whose capital is several, such as ß, are those that fold to
  // several.
  std::array<utf8proc_int32_t, 4> folded{};
  const utf8proc_ssize_t count =
      utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  if (count == 1 || utf8proc_category(code) == UTF8PROC_CATEGORY_LU) {
    return to_utf8(wanted == Case::kUpper ? utf8proc_toupper(code) : utf8proc_totitle(code));
  }
  if (wanted == Case::kTitle && (code == U'ŉ' || folded.at(count - 1) == U'ι')) {
    fail("the title case of U+{:04X} is not supported", uint32_t{code});
  }
  std::string result;
  for (int i = 0; i < count; ++i) {
    result += to_utf8(i == 0 || wanted == Case::kUpper ? utf8proc_toupper(folded.at(i)) : folded.at(i));
  }
  return result;
}

}  // namespace nybble::jinja
