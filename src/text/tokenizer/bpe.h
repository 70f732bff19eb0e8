#pragma once

// Byte-pair encoding, the last stage of Tokenizer::encode(): merges each pre-tokenized piece into ids.

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/interruption.h"
#include "text/tokenizer/vocabulary.h"

namespace nybble {

// What a pair of neighbouring tokens becomes. The lowest rank merges first.
struct Merge {
  static constexpr uint32_t kNever = UINT32_MAX;

  uint32_t rank = kNever;
  int32_t result = 0;
};

class MergeTable {
 public:
  // Room for this many calls of `add`.
  explicit MergeTable(size_t capacity = 0);

  void add(int32_t left, int32_t right, Merge merge) { slots_[slot_of(left, right)] = {left, right, merge}; }
  Merge find(int32_t left, int32_t right) const { return slots_[slot_of(left, right)].merge; }

 private:
  struct Slot {
    int32_t left = 0;
    int32_t right = 0;
    Merge merge;
  };

  size_t slot_of(int32_t left, int32_t right) const;

  std::vector<Slot> slots_;  // open addressing; at most two thirds full
};

// SentencePiece's kind of BPE, as in Gemma. It starts from characters, and spells one that is no token in its bytes.
// Its pieces have kSpaceMark where the vocabulary has a space.
struct ByteFallback {
  std::array<int32_t, 256> ids{};  // of each byte
  // The bytes that some merge joins to a space after them. Before any other space, a piece can be cut for speed.
  std::bitset<256> joins_space;
};

struct BpeModel {
  Vocabulary vocabulary;
  MergeTable merges;
  bool ignore_merges = false;  // a piece that is a token is not merged from its bytes
  // As in tiktoken: there is no table, and any pair that spells a token merges, the lowest id first. Every byte must
  // be a token.
  bool ids_are_ranks = false;
  // Stands for a byte that the vocabulary lacks. Without it, such a byte is dropped.
  std::optional<int32_t> unknown;
  bool fuse_unknown = false;
  std::optional<ByteFallback> byte_fallback;
};

// Byte-pair encoding of one piece after another, in O(n log n). Holds the working memory of one thread.
class BpeEncoder {
 public:
  explicit BpeEncoder(const BpeModel& model);

  // `piece` is shorter than 2 GB. With byte fallback it must be valid UTF-8.
  void encode(std::string_view piece, std::vector<int32_t>& ids);

 private:
  static constexpr int32_t kNone = -1;

  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
    Merge with_next;
  };

  void split_into_bytes(std::string_view piece);
  void encode_characters(const ByteFallback& fallback, std::string_view piece, std::vector<int32_t>& ids);
  void add_symbol(int32_t id);
  // Merges the symbols, and appends their ids.
  void merge_symbols(std::vector<int32_t>& ids);
  Merge merge_with_next(int32_t left) const;
  void consider_pair(int32_t left);

  const BpeModel& model_;
  std::array<std::optional<int32_t>, 256> byte_ids_;
  std::string_view piece_;
  std::vector<Symbol> symbols_;  // a linked list; a merge keeps the left place
  std::vector<uint64_t> queue_;  // a heap of rank and place, which may be out of date
  CheckEvery interruption_;
};

}  // namespace nybble
