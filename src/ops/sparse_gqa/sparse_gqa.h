#pragma once

// Grouped-query attention over the tokens that an indexer has chosen. Norms and RoPE have been applied. The inputs are
// the heads' queries, the positions to see, and [keys | values] of the token, which are cached. Positions that are
// negative or later than the token's are left out, and with nothing to see the output is 0.

#include "ops/portable_op.h"

namespace nybble {

struct SparseGqaOp : PortableOp {
  // A thread of the portable kernel sums one channel.
  static constexpr int kMaxHeadDim = 256;

  SparseGqaOp(int own_kv_heads, int own_head_dim, float own_score_scale, int own_kind)
      : kv_heads(own_kv_heads), head_dim(own_head_dim), score_scale(own_score_scale), kind(own_kind) {}

  std::string_view name() const override { return "sparse_gqa"; }
  std::string describe() const override;
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;
  int cached_columns() const override { return 2 * kv_heads * head_dim; }
  int kv_kind() const override { return kind; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int kv_heads;
  int head_dim;
  float score_scale;
  int kind;
};

}  // namespace nybble
