#pragma once

// The pre-tokenizer, which cuts normalized text into words by regular expressions. Tokenizer hands each to BPE.

#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "text/tokenizer/pattern.h"

namespace nybble {

// Cuts text at the matches of a pattern.
struct Split {
  // What becomes of a match.
  enum class Behavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

  Pattern pattern;
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;  // the text between matches counts as the matches
};

// Cuts text into the pieces within which bytes merge. Each split works on the pieces of the one before.
struct PreTokenizer {
  std::vector<Split> splits;
  // Then, each piece that does not start with a space gets one.
  bool add_prefix_space = false;
  std::vector<Split> splits_after_prefix;

  // Visits no empty piece.
  void for_each_piece(std::string_view text, FunctionRef<void(std::string_view)> visit) const;
};

}  // namespace nybble
