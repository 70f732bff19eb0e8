#pragma once

// The gated MLP as ops: down(gating(gate(x), up(x))). The Decoder reads its parts from a checkpoint.

#include "ops/gemm.h"
#include "ops/program.h"

namespace nybble {

struct MlpParts {
  Part gate;
  Part up;
  Part down;

  int width() const { return gate.outputs(); }
};

// Returns a new fp32 value.
View add_mlp(Program& program, const std::string& module, const MlpParts& parts, const Gating& gating,
             const View& input);

}  // namespace nybble
