#pragma once

#include "models/shares.h"

namespace nybble {

struct MlpParts {
  Part gate;
  Part up;
  Part down;

  int width() const { return gate.outputs(); }
  std::vector<Part> gate_and_up(Range rows) const { return {gate.with_rows(rows), up.with_rows(rows)}; }
};

// gating(gate(x), up(x)) of the normed residual stream: of one MLP, or with a routing of each pair's expert.
class GatedProjection {
 public:
  GatedProjection(Model& model, const std::vector<std::vector<Part>>& members, int width, const RmsNorm& norm,
                  const Gating& gating, const std::optional<Routing>& routing = std::nullopt);

  // Returns kMixed, and may use kProjected.
  Matrix apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int tokens) const;

 private:
  bool fused() const { return gate_up_.epilogue() == Epilogue::kGated; }

  Projection gate_up_;
  Gating gating_;
  int width_;
  int pairs_a_token_;
};

class GatedMlp : public Block {
 public:
  GatedMlp(Model& model, const MlpParts& parts, const RmsNorm& norm, const Gating& gating);

  void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const override;

 private:
  Range own_;
  std::optional<GatedProjection> gate_up_;
  BlockOutput down_;
};

}  // namespace nybble
