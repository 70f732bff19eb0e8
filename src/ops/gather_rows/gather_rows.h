#pragma once

// From a row for each token to a row for each output of the step, which are the rows that get logits.

#include "ops/portable_op.h"

namespace nybble {

struct GatherRowsOp : PortableOp {
  std::string_view name() const override { return "gather_rows"; }
  bool mixes_rows() const override { return true; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
