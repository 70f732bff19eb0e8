#pragma once

// Finds added and special tokens in a text, the first stage of Tokenizer::encode(). What lies between them goes on to
// BPE.

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/function_ref.h"
#include "text/tokenizer/unicode.h"

namespace nybble {

// A token that is looked for in the text before anything merges.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // is looked for after normalization
  bool single_word = false;  // never beside a word character
  bool lstrip = false;       // takes the white space on its left
  bool rstrip = false;       // and on its right
};

class AddedTokenMatcher {
 public:
  // Its content is not empty.
  void add(AddedToken token);

  // The first range of the text, among those that a match overlaps, in which this token is ordinary text.
  using FindGuard = FunctionRef<std::optional<ByteRange>(const AddedToken& token, ByteRange match)>;

  // Cuts valid UTF-8 at the leftmost, longest tokens, and visits the parts in order.
  void split(std::string_view text, FindGuard find_guard, FunctionRef<void(ByteRange)> visit_text,
             FunctionRef<void(int32_t)> visit_token) const;

 private:
  static constexpr int32_t kNoToken = -1;

  const AddedToken* longest_at_start(std::string_view text) const;
  // Null if none starts at `position`, which then moves on.
  const AddedToken* allowed_at(std::string_view text, size_t& position, FindGuard find_guard) const;

  std::vector<AddedToken> tokens_;
  std::bitset<256> first_bytes_;
  // A trie whose root is node 0.
  std::unordered_map<size_t, size_t> children_;  // by node * 256 + byte
  std::vector<int32_t> token_at_node_{kNoToken};
};

}  // namespace nybble
