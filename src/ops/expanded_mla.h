#pragma once

// MLA's second form, for the long chunks of a prompt.
//
// The absorbed form attends over the cached latents as they are, which suits a few rows but takes 3.4 times the
// arithmetic for each pair of a query and a key. The expanded form first turns the latents into each head's keys and
// values, by one GEMM. layers/mla.cpp describes both. compile/ keeps the second only where the attention kernel offers
// it, and then gives the absorbed form's GEMMs only the rows that it leaves.

#include "ops/attention.h"
#include "ops/gemm.h"

namespace nybble {

// A head's query is [plain | rotary], and the GEMM gives it [plain key | value].
struct MlaHead {
  int plain = 0;
  int rotary = 0;
  int value = 0;
  bool interleaved = true;  // a query's rotary pairs are neighbours, and not half a width apart
};

// From the heads' queries to their outputs, for the rows that the attention node of its module left out. The queries
// may be overwritten.
struct ExpandedMlaOp : Op {
  ExpandedMlaOp(MlaHead own_head, Part own_expansion) : head(own_head), expansion(std::move(own_expansion)) {}

  std::string_view name() const override { return "expanded_mla"; }
  bool accumulates() const override { return true; }
  bool mixes_rows() const override { return true; }
  std::shared_ptr<const Op> shard(const OpShard& shard) const override {
    const int rows = head.plain + head.value;
    return std::make_shared<ExpandedMlaOp>(head,
                                           expansion.with_rows({shard.units.begin * rows, shard.units.end * rows}));
  }

  MlaHead head;
  Part expansion;  // takes the latents as they are cached, with no transform or rounding
};

// An attention kernel over a latent cache that has the expanded form too.
class ExpandingAttention : public Attention {
 public:
  // Once, before the first step. From then on apply() caches the keys of long chunks, but need not attend for them.
  virtual void expand_prompts(const MlaHead& head) = 0;
  // The running step's rows up to the last that is not in a long chunk.
  virtual int absorbed_rows() const = 0;
  // After apply(), for the long chunks.
  virtual void attend_expanded(Linear& expansion, const Matrix& queries, const Matrix& output) = 0;
};

}  // namespace nybble
