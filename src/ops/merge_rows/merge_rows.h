#pragma once

// Makes one row of each so many neighbours, as an encoder makes a token of some patches: their mean if the output is as
// wide as the input, and else all of them side by side.

#include "ops/portable_op.h"

namespace nybble {

struct MergeRowsOp : PortableOp {
  explicit MergeRowsOp(int own_count) : count(own_count) {}

  std::string_view name() const override { return "merge_rows"; }
  bool mixes_rows() const override { return true; }
  int inputs_a_row() const override { return count; }
  std::string describe() const override;
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int count;
};

}  // namespace nybble
