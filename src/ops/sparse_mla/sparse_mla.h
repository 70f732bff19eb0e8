#pragma once

// MLA in its absorbed form, over some of the cached entries, each of which is both a key and its value. An entry is a
// token, or a finished group of pooled tokens. RoPE has been applied. The inputs, in order:
//
//   the heads' queries
//   if `is_listed`, the numbers of the entries to see; those that are negative or do not exist yet are left out
//   if it `continues`, the unfinished output of another such op, whose softmax this one's entries join
//   the token's entry, which is cached
//
// With nothing to see, the output is 0.

#include "ops/portable_op.h"

namespace nybble {

struct SparseMlaOp : PortableOp {
  // A thread of the portable kernel sums three channels.
  static constexpr int kMaxHeadDim = 768;

  SparseMlaOp(int own_head_dim, float own_score_scale, int own_kind)
      : head_dim(own_head_dim), score_scale(own_score_scale), kind(own_kind) {}

  std::string_view name() const override { return "sparse_mla"; }
  std::string describe() const override;
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;
  int cached_columns() const override { return head_dim; }
  int kv_kind() const override { return kind; }
  int entry_tokens() const override { return group; }
  std::vector<float> constants() const override { return sinks; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  // Calls `see` with the number of each entry that a row attends to.
  void for_each_entry(const OpCall& call, int row, int position, FunctionRef<void(int)> see) const;

  int head_dim;
  float score_scale;
  int kind;
  int group = 1;
  bool is_listed = true;
  int window = 0;            // without a list, the last so many entries are seen; 0 for all
  std::vector<float> sinks;  // as in AttentionLayer; none if it continues
  bool continues = false;
  bool is_unfinished = false;  // each head of the output has one more column: the logarithm of the softmax's sum
};

}  // namespace nybble
