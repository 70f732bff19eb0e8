#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/error.h"
#include "text/tokenizer/unicode_tables.h"

namespace nybble {
namespace {

const CodePointRange* find_range(std::span<const CodePointRange> table, char32_t character) {
  if (character < table.front().first) return nullptr;
  const auto row = std::ranges::lower_bound(table, character, {}, &CodePointRange::last);
  return row != table.end() && row->first <= character ? &*row : nullptr;
}

size_t size_from_lead(uint8_t lead) { return lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4; }

// Letters in circles and squares are alphabetic, though their category is that of symbols.
constexpr CodePointRange kEnclosedLetters[] = {
    {0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}};

}  // namespace

Utf8Start classify_utf8(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Utf8Start::Kind::kCharacter, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Start::Kind::kInvalid, 1};
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t size = size_from_lead(lead);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Utf8Start::Kind::kIncomplete, i};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < lowest || byte > highest) return {Utf8Start::Kind::kInvalid, i};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {Utf8Start::Kind::kCharacter, size};
}

void require_utf8(std::string_view text, std::string_view what) {
  for (size_t position = 0; position < text.size();) {
    const Utf8Start start = classify_utf8(text.substr(position));
    if (start.kind != Utf8Start::Kind::kCharacter) {
      fail("{} is not valid UTF-8: byte 0x{:02X} at offset {}", what, static_cast<uint8_t>(text[position]), position);
    }
    position += start.size;
  }
}

char32_t next_character(std::string_view text, size_t& position) {
  const auto lead = static_cast<uint8_t>(text[position++]);
  if (lead < 0x80) return lead;
  const size_t size = size_from_lead(lead);
  char32_t character = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) character = character << 6 | (text[position++] & 0x3F);
  return character;
}

char32_t previous_character(std::string_view text, size_t& position) {
  --position;
  while ((text[position] & 0xC0) == 0x80) --position;
  size_t start = position;
  return next_character(text, start);
}

void append_utf8(std::string& text, char32_t character) {
  utf8proc_uint8_t bytes[4];
  const auto size = utf8proc_encode_char(static_cast<int32_t>(character), bytes);
  text.append(reinterpret_cast<const char*>(bytes), size);
}

bool is_white_space(char32_t character) {
  if ((character >= '\t' && character <= '\r') || character == 0x85) return true;
  const auto category = utf8proc_category(static_cast<int32_t>(character));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_word_character(char32_t character) {
  const auto category = utf8proc_category(static_cast<int32_t>(stand_in(character)));
  const bool letter_mark_or_digit = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL;
  const bool joiner = category == UTF8PROC_CATEGORY_PC || character == 0x200C || character == 0x200D;
  return letter_mark_or_digit || joiner || find_range(kEnclosedLetters, character) != nullptr;
}

char32_t stand_in(char32_t character) {
  const CodePointRange* row = find_range(kStandIns, character);
  return row != nullptr ? row->stand_in : character;
}

bool is_unknown_to_normalizer(char32_t character) { return find_range(kUnknownToNormalizer, character) != nullptr; }

}  // namespace nybble
