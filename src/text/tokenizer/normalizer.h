#pragma once

// Unicode normalization and SentencePiece's marking of spaces, which Tokenizer applies before it cuts a text into
// pieces.

#include <span>
#include <string>
#include <string_view>

#include "text/tokenizer/unicode.h"

namespace nybble {

// One of Unicode's four normal forms.
struct NormalForm {
  bool compatibility = false;  // the K of NFKC and NFKD
  bool composed = false;
};

// `marked` holds ascending, disjoint ranges of `text`. They are moved so that they cover all that their characters
// became or changed.
std::string normalize(std::string_view text, NormalForm form, std::span<ByteRange> marked = {});

// What SentencePiece writes for a space: U+2581.
inline constexpr std::string_view kSpaceMark = "\xE2\x96\x81";

// Replaces each space by that mark, and moves the `marked` ranges along.
std::string mark_spaces(std::string_view text, std::span<ByteRange> marked = {});
// The other way round.
std::string unmark_spaces(std::string_view text);

}  // namespace nybble
