#pragma once

// The chain of ops in a gated delta net, as the tuned kernels that claim it see it. Its inputs are [q | k | v] before
// the convolution, [b | a], and the gate of the norm, if it has one.
//
// Those kernels give each value head its own copy of the convolution's window for q and k. That is 3% more state, and
// then no head waits for another.

#include <optional>
#include <string>

#include "ops/causal_conv/causal_conv.h"
#include "ops/gated_delta_rule/gated_delta_rule.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble {

struct DeltaNet {
  static constexpr std::string_view kChain = "causal_conv+gated_delta_rule+rms_norm";
  static constexpr std::string_view kChainWithSigmoid = "causal_conv+gated_delta_rule+rms_norm+sigmoid_gate";

  // The problem's op is a chain of either name, and outlives this.
  explicit DeltaNet(const OpProblem& problem);

  // Why those ops do not make a delta net, if they do not.
  std::optional<std::string> mismatch(bool needs_gate = true) const;

  const CausalConvOp& conv;
  const GatedDeltaRuleOp& rule;
  const RmsNormOp& norm;
  bool has_sigmoid;  // in place of the SiLU of its gate
  bool is_gated;
};

// For tests: one with made-up weights.
OpProblem delta_net_example(const DeltaHeads& heads, int taps, bool has_sigmoid = false);

}  // namespace nybble
