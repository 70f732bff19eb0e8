#pragma once

// output += input, as into the residual stream. With a second input of one column, each row of the first is multiplied
// by the sigmoid of that. A plain one after a GEMM is fused into it.

#include "ops/portable_op.h"

namespace nybble {

struct AddOp : PortableOp {
  std::string_view name() const override { return "add"; }
  bool accumulates() const override { return true; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
