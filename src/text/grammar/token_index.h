#pragma once

// The vocabulary as tries and ready-made masks, which ValueMatcher walks to find the allowed tokens. ConstraintCompiler
// builds it once, and all requests share it.

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace nybble {

inline void allow_token(std::span<uint32_t> mask, int32_t token) { mask[token / 32] |= 1U << (token % 32); }
inline bool allows_token(std::span<const uint32_t> mask, int32_t token) {
  return (mask[token / 32] >> (token % 32) & 1) != 0;
}
inline void forbid_token(std::span<uint32_t> mask, int32_t token) { mask[token / 32] &= ~(1U << (token % 32)); }

// A vocabulary's tokens of text, arranged for finding all that a grammar allows.
class TokenIndex {
 public:
  // Longer tokens never appear in a grammar's output.
  static constexpr size_t kMaxTokenBytes = 255;
  // A plain token has up to this many whole characters, which may all stand in any string as they are. Nearly all
  // tokens are plain, so inside a string only a few have to be tried.
  static constexpr int32_t kMaxPlainLength = 32;

  // A trie is a list of these in depth-first order.
  struct TrieNode {
    int32_t token;  // that ends here, or -1
    uint32_t end;   // of the nodes below this one
    uint8_t byte;
    uint8_t position;  // of the byte in its tokens
  };
  using Trie = std::vector<TrieNode>;

  TokenIndex(Tokenizer tokenizer, int vocabulary);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  size_t mask_words() const { return text_mask_.size(); }
  // As Tokenizer::find(), among the tokens that the model can write.
  std::optional<int32_t> find(std::string_view token) const;
  // Those that the text spells, and that are not among `tokens` yet.
  void add_special_tokens_in(std::string_view text, std::vector<int32_t>& tokens) const;
  const Trie& all_tokens() const { return all_tokens_; }
  const Trie& tokens_not_plain() const { return tokens_not_plain_; }

  // The text tokens that may start or end a scalar in an array.
  std::span<const int32_t> item_enders() const { return item_enders_; }
  // The text tokens that could hold the tag that opens a call, and more.
  std::span<const int32_t> tag_holders() const { return tag_holders_; }
  // Those of all_tokens() that are longer than these bytes, and start with them.
  std::vector<int32_t> tokens_extending(std::string_view bytes) const;

  // Those of all_tokens() with which these bytes start.
  void for_each_token_starting(std::string_view bytes, FunctionRef<void(int32_t)> visit) const;

  // These write the whole mask.
  void fill_with_any_token(std::span<uint32_t> mask) const;
  void fill_with_text_tokens(std::span<uint32_t> mask) const;
  void fill_with_plain_tokens(std::span<uint32_t> mask, int32_t max_length) const;

 private:
  Tokenizer tokenizer_;
  int vocabulary_;
  Trie all_tokens_;
  Trie tokens_not_plain_;
  std::vector<int32_t> item_enders_;
  std::vector<int32_t> tag_holders_;
  std::vector<uint32_t> text_mask_;
  std::vector<uint32_t> known_mask_;                // with the special tokens
  std::vector<std::vector<uint32_t>> plain_masks_;  // by greatest length
};

}  // namespace nybble
