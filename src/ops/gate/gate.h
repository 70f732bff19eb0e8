#pragma once

// The activation of a gated MLP: output = Gating(gate, up), where the input is gate and up side by side, or up is a
// second input. With one input it is fused into the GEMM before it, unless gate and up are stored in different schemes.

#include "ops/linear.h"
#include "ops/portable_op.h"

namespace nybble {

struct GateOp : PortableOp {
  explicit GateOp(const Gating& own) : gating(own) {}

  std::string_view name() const override { return "gate"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  Gating gating;
};

// The definition, which the emulated GEMM's epilogue shares.
float gated(const Gating& gating, double gate, double up);

}  // namespace nybble
