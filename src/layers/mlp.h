#pragma once

// The MLP as ops: down(gating(gate(x), up(x))), or with no gate down(relu(up(x))^2). The Decoder reads its parts from a
// checkpoint.

#include "ops/gemm.h"
#include "ops/program.h"

namespace nybble {

struct MlpParts {
  std::optional<Part> gate;
  Part up;
  Part down;

  int width() const { return up.outputs(); }
  // The layers of the first GEMM, and the runs of its output.
  std::vector<Part> first() const { return gate ? std::vector{*gate, up} : std::vector{up}; }
  std::vector<Run> first_runs() const { return std::vector<Run>(gate ? 2 : 1, {Run::Per::kUnit, 1}); }
};

// Returns a new fp32 value.
View add_mlp(Program& program, const std::string& module, const MlpParts& parts, const Gating& gating,
             const View& input);

}  // namespace nybble
