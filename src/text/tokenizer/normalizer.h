#pragma once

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

}  // namespace nybble
