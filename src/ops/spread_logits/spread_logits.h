#pragma once

// From a drafter's logits to one for each token of the model. Those that the drafter lacks cannot be drawn. Its draws
// are then tokens, which the next step can read on the device, and they have the model's own noise.

#include "ops/portable_op.h"

namespace nybble {

struct SpreadLogitsOp : PortableOp {
  // Logits of tokens past the vocabulary are dropped.
  SpreadLogitsOp(std::span<const int32_t> token_of_logit, int vocabulary);

  std::string_view name() const override { return "spread_logits"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  std::vector<float> constants() const override { return {logit_of_token.begin(), logit_of_token.end()}; }
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  std::vector<int32_t> logit_of_token;  // or -1
};

}  // namespace nybble
