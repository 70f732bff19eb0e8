#pragma once

// output = max(input, 0)^2, value by value: the activation of Nemotron's MLPs, which have no gate.

#include "ops/portable_op.h"

namespace nybble {

struct SquaredReluOp : PortableOp {
  std::string_view name() const override { return "squared_relu"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
