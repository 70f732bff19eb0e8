#pragma once

// A tokenizer as data. The readers of tokenizer.json and tiktoken.model return one, and Tokenizer runs it.

#include <cstdint>
#include <optional>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace nybble {

// Which stretches of text between added tokens get SentencePiece's leading space.
enum class SpacePrefix {
  kNone,
  kNormalizer,  // all, and before the normalized added tokens are looked for
  kAlways,      // those that have none
  kFirst,       // the one that starts the text, if it has none
};

// What a tokenizer does, whichever file format described it. Each format's reader ends in this.
struct TokenizerDefinition {
  std::vector<AddedToken> added_tokens;  // the model's vocabulary has their bytes too
  std::optional<NormalForm> normal_form;
  bool marks_spaces = false;       // in place of a normal form, as in SentencePiece
  bool marks_spaces_late = false;  // by Metaspace, after all added tokens have been found
  SpacePrefix space_prefix = SpacePrefix::kNone;
  bool strips_first_space = false;
  PreTokenizer pre_tokenizer;
  BpeModel model;
  // The ids around a text that is encoded with special tokens.
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
  // From here on, ids are of special tokens that the settings name and no file numbers.
  int32_t first_unstated_id = INT32_MAX;
};

}  // namespace nybble
