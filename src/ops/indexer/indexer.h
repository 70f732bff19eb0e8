#pragma once

// The indexer of DeepSeek sparse attention, which chooses the tokens that a query may see. The inputs are a token's
// index queries, a weight for each, and its one index key, which is cached. Each token up to its own scores
//
//   the sum over heads of weight * max(query . key, 0)
//
// The fp32 output lists the positions of the best, and of equals the first, in ascending order and padded with -1.
//
// Where tokens are pooled, it scores the finished groups instead, each by the key of its last token. The output lists
// either the groups' numbers, or their tokens and then those of the unfinished group.

#include "ops/portable_op.h"

namespace nybble {

struct IndexerOp : PortableOp {
  // The portable kernel keeps a key in a thread's registers, and the best so far in shared memory.
  static constexpr int kMaxDim = 128;
  static constexpr int kMaxChosen = 2048;
  // fp32 holds every position up to this.
  static constexpr int kMaxContext = 1 << 24;

  IndexerOp(int own_dim, int own_kind) : dim(own_dim), kind(own_kind) {}

  std::string_view name() const override { return "indexer"; }
  std::string describe() const override;
  int cached_columns() const override { return dim; }
  int kv_kind() const override { return kind; }
  int entry_tokens() const override { return group; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  // Writes a row's output from the choice_key() of each entry's score. Those are not read if all entries are chosen.
  void list_best(std::span<const uint32_t> scores, std::span<uint32_t> scratch, int tokens,
                 std::span<float> output) const;
  // Columns of the output for each chosen key.
  int columns_each() const { return lists_tokens ? group : 1; }

  int dim;
  int kind;
  int group = 1;
  bool lists_tokens = true;
};

}  // namespace nybble
