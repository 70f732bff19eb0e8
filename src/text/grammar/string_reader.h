#pragma once

// JSON's syntax for strings, with escapes and UTF-8, checked against a node's pattern and lengths. NodeReader calls it
// for each byte.

#include <cstdint>
#include <optional>

#include "text/grammar/cursor.h"

namespace nybble {

// Takes one byte of a JSON string or of raw text, with what encloses it.
// Where the content is restricted, \u spells only control characters.
std::optional<Cursor> read_string_byte(const StringNode& string, Cursor cursor, uint8_t byte);

}  // namespace nybble
