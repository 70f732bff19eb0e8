#pragma once

// output = first input * sigmoid(second input), value by value: the gate on the heads of gated attention.

#include "ops/portable_op.h"

namespace nybble {

struct SigmoidGateOp : PortableOp {
  std::string_view name() const override { return "sigmoid_gate"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
