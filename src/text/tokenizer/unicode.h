#pragma once

// UTF-8 decoding and the character classes that the `tokenizers` library goes by. The tokenizer, the grammars and the
// reply parsers use it.

#include <cstddef>
#include <string>
#include <string_view>

namespace nybble {

// The bytes begin .. end - 1 of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  std::string_view of(std::string_view text) const { return text.substr(begin, end - begin); }
};

// How some bytes begin. An invalid start is as long as the part that one U+FFFD replaces.
struct Utf8Start {
  enum class Kind { kCharacter, kIncomplete, kInvalid };
  Kind kind;
  size_t size;
};

// `bytes` is not empty.
Utf8Start classify_utf8(std::string_view bytes);

// Fails with the offset of the first bad byte. `what` names the text.
void require_utf8(std::string_view text, std::string_view what);

// These two read valid UTF-8, and move `position` over the character.
char32_t next_character(std::string_view text, size_t& position);
char32_t previous_character(std::string_view text, size_t& position);

void append_utf8(std::string& text, char32_t character);

bool is_white_space(char32_t character);
bool is_word_character(char32_t character);

// The patterns of the `tokenizers` library know Unicode 16, and PCRE2 may know as little as 14. For a character on
// which editions differ, this gives an old one of the same category and UTF-8 length; for any other, itself.
char32_t stand_in(char32_t character);

// The library's normalizers know Unicode 9, and leave later characters alone.
bool is_unknown_to_normalizer(char32_t character);

}  // namespace nybble
