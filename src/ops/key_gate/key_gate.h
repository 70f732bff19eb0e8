#pragma once

// How much of what Qwen3.8-Flash-Next has looked up goes into each residual stream. The inputs are a key and a query
// for each stream, side by side, and one value:
//
//   a stream's output = sigmoid(the signed square root of (key . query / sqrt(channels))) * value

#include "ops/portable_op.h"

namespace nybble {

struct KeyGateOp : PortableOp {
  // Under the root, a score that is not 0 counts as at least this much.
  static constexpr float kLeastScore = 1e-6F;

  std::string_view name() const override { return "key_gate"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
