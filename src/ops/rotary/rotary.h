#pragma once

// RoPE outside an attention kernel, for sparse MLA and its indexer. It turns some channels of each head, in place.

#include "ops/portable_op.h"

namespace nybble {

struct RotaryOp : PortableOp {
  RotaryOp(Rope own_rope, int own_head_dim, bool own_interleaved = false)
      : rope(std::move(own_rope)), head_dim(own_head_dim), interleaved(own_interleaved) {}

  std::string_view name() const override { return "rotary"; }
  bool accumulates() const override { return true; }
  bool mixes_rows() const override { return true; }
  std::string describe() const override;
  std::vector<float> constants() const override { return rope.frequencies; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int pairs() const { return static_cast<int>(rope.frequencies.size()); }

  Rope rope;
  int head_dim;
  bool interleaved;       // a pair is two neighbours, and not as Rope describes it
  int first_channel = 0;  // of a head, that turns
  int earlier = 0;        // the position is taken to be so much less
};

}  // namespace nybble
