#pragma once

// output = first input * sigmoid(the largest value in that row of the second input). Llama 4 sends a token to one
// expert, and weights that expert's input by its router logit where other families weight the output.

#include "ops/portable_op.h"

namespace nybble {

struct RouterGateOp : PortableOp {
  std::string_view name() const override { return "router_gate"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
