#pragma once

// The tokenizer: text to ids, and ids to bytes. ServedModel and the commands load it from a model's folder, and
// prompts, reply parsers and grammars share it.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "text/prompt.h"

namespace nybble {

// BPE over bytes, or over characters with byte fallback, id for id as in the `tokenizers` library or in tiktoken. Any
// number of threads may share one.
class Tokenizer {
 public:
  // From tiktoken.model, or else tokenizer.json, or else tekken.json, with the settings in the files beside it.
  static Tokenizer load(const std::filesystem::path& model_folder);

  // Special tokens in the text are recognised. `add_special_tokens` asks for those that the tokenizer puts around a
  // text, such as BOS. Text that is not UTF-8 is an error.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;
  // The ids of the joined spans. A special token that overlaps any text but the template's stays ordinary text, and so
  // does another added token if `stays_text` says so for the author of that text.
  using StaysText = FunctionRef<bool(std::string_view token, Author author)>;
  std::vector<int32_t> encode(const Prompt& prompt, bool add_special_tokens, StaysText stays_text) const;
  // With nothing around them, and only special tokens kept out.
  std::vector<int32_t> encode(const Prompt& prompt) const;

  // May be part of a character. Empty for unknown ids.
  std::string_view token_bytes(int32_t id) const;
  bool is_special(int32_t id) const;
  // The added token with this content, or else the token with these bytes: "\n", not its spelling in the file.
  std::optional<int32_t> find(std::string_view token) const;
  // As tokenizer_config.json or special_tokens_map.json names it.
  std::optional<int32_t> eos() const { return eos_; }
  // Whether the space that starts the text of a whole sequence is one that encoding put there.
  bool strips_first_space() const;
  // One more than the highest id. A model's embedding may have more rows.
  int size() const;

 private:
  struct Tables;
  class Encoder;

  Tokenizer() = default;

  std::shared_ptr<const Tables> tables_;
  std::optional<int32_t> eos_;
};

}  // namespace nybble
