#pragma once

// What the files beside a vocabulary say: tokenizer_config.json, and the older special_tokens_map.json and
// added_tokens.json. They are read as transformers 5 reads them, for the tokenizer and for chat templates.

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/added_tokens.h"

namespace nybble {

struct TokenizerSettings {
  static TokenizerSettings load(const std::filesystem::path& folder);

  // Fails on a setting that would change ids or text in a way that we do not follow.
  void require_supported(bool is_tiktoken) const;
  // Whether each text gets a leading space, given what tokenizer.json says.
  bool adds_prefix_space(bool in_tokenizer_json) const;
  // Null if no token has this name, such as "eos_token".
  const AddedToken* named(std::string_view name) const;

  std::filesystem::path folder;
  Setting config;
  bool is_tekken = false;  // the folder has Mistral's own file, and no tokenizer.json
  // Tokens with stated ids, ascending. They change tokenizer.json's own, unless they are from added_tokens.json.
  std::vector<AddedToken> numbered;
  bool numbered_yield = false;
  // Special tokens with no id: those with names, then the others. Each is added unless it is an added token already,
  // in which case only a name makes it special.
  std::vector<std::pair<std::string, AddedToken>> named_tokens;
  std::vector<AddedToken> extra_tokens;
  bool redefines_special_tokens = false;  // Qwen's class adds them all again, as plain special tokens
};

// An entry of a list of added tokens, without its id. `special` is for an entry that does not say.
AddedToken read_added_token(const Setting& entry, bool special);

}  // namespace nybble
