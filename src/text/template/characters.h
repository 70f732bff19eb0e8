#pragma once

// Unicode for the Jinja interpreter, whose lexer, string methods and printing must agree with Python's.

#include <string>
#include <string_view>

// Code points and their properties, as Python sees them. All but is_utf8 expect valid UTF-8.
namespace nybble::jinja {

struct Character {
  char32_t code;
  size_t begin;
  size_t end;
};

bool is_utf8(std::string_view text);
Character character_at(std::string_view text, size_t begin);
Character character_before(std::string_view text, size_t end);
size_t count_characters(std::string_view text);
std::string to_utf8(char32_t code);

template <typename Visit>
void for_each_character(std::string_view text, const Visit& visit) {
  for (size_t offset = 0; offset < text.size();) {
    const Character character = character_at(text, offset);
    visit(character);
    offset = character.end;
  }
}

bool is_space(char32_t code);
bool is_line_break(char32_t code);
bool is_printable(char32_t code);
bool is_letter(char32_t code);
bool is_decimal(char32_t code);
bool is_digit(char32_t code);
bool is_cased(char32_t code);

// The first offset from `begin` on that holds no white space, and the last such end up to `end`.
size_t skip_space(std::string_view text, size_t begin);
size_t skip_space_backwards(std::string_view text, size_t end);

enum class Case { kLower, kUpper, kTitle };

// One character of `text` in another case, which may be several characters or depend on the neighbours.
std::string in_case(std::string_view text, Character character, Case wanted);

}  // namespace nybble::jinja
