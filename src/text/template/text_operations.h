#pragma once

// String operations that Jinja's filters and Python's methods share, such as strip, split and replace.

#include <string_view>

#include "text/template/characters.h"
#include "text/template/value.h"

// The operations of Python's str. Every byte of a result keeps the author of the byte that it came from.
namespace nybble::jinja {

// In linear time whatever the needle; npos if it is absent.
size_t find_text(std::string_view text, std::string_view needle, size_t from = 0);

enum class Side { kLeft, kRight, kBoth };

// `characters` and `separator` are none for white space. A negative limit is no limit.
Text strip(const Text& text, const Value& characters, Side side);
Items split(const Text& text, const Value& separator, Integer limit);
Items split_from_right(const Text& text, const Value& separator, Integer limit);
Items split_lines(const Text& text, bool keep_ends);
Text replace(const Text& text, std::string_view old, const Text& replacement, Integer limit);
Text reverse(const Text& text);
Text repeat(const Text& text, Integer times);
Text escape_html(const Text& text);

Text change_case(const Text& text, Case wanted);
Text capitalize(const Text& text);
// str.title and Jinja's `title` disagree on where a word starts.
Text title_as_python(const Text& text);
Text title_as_jinja(const Text& text);

}  // namespace nybble::jinja
