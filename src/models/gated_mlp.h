#pragma once

#include "models/projection.h"

namespace nybble {

struct MlpParts {
  Part gate;
  Part up;
  Part down;
};

// down(gating(gate(x), up(x))) of the normed residual stream: one MLP, or with a routing one for each expert.
class GatedMlp {
 public:
  GatedMlp(Model& model, const std::vector<MlpParts>& members, const RmsNorm& norm, const Gating& gating,
           const std::optional<Routing>& routing = std::nullopt);

  // One MLP adds to `output`. Experts write a row of it for each pair. It may not be kProjected or kMixed.
  void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, const Matrix& output,
             int tokens) const;

 private:
  bool fused() const { return gate_up_.epilogue() == Epilogue::kGated; }

  Projection gate_up_;
  Projection down_;
  Gating gating_;
  int width_;
  int pairs_a_token_;
};

}  // namespace nybble
