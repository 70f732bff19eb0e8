#pragma once

// The test by which every tool-call parser tells a function's name from other text.

#include <string_view>

#include "text/tokenizer/unicode.h"

namespace nybble {

// Bounds the text that is held back as a possible name.
inline constexpr size_t kMaxNameBytes = 256;

// Wider than what OpenAI allows, but no prose and no markup.
inline bool is_function_name(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes || name.find_first_of("<>{}\"") != std::string_view::npos)
    return false;
  while (!name.empty()) {
    const Utf8Start start = classify_utf8(name);
    if (start.kind != Utf8Start::Kind::kCharacter || static_cast<unsigned char>(name.front()) <= ' ') return false;
    name.remove_prefix(start.size);
  }
  return true;
}

}  // namespace nybble
