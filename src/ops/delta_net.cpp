#include "ops/delta_net.h"

#include <cmath>

#include "ops/op_chain.h"
#include "ops/sigmoid_gate/sigmoid_gate.h"

namespace nybble {
namespace {

std::vector<float> made_up_weights(int count, float middle) {
  std::vector<float> weights(count);
  for (int i = 0; i < count; ++i) weights[i] = middle + std::sin(static_cast<float>(i));
  return weights;
}

}  // namespace

DeltaNet::DeltaNet(const OpProblem& problem)
    : conv(op_of<CausalConvOp>(problem)),
      rule(op_of<GatedDeltaRuleOp>(problem, 1)),
      norm(op_of<RmsNormOp>(problem, 2)),
      has_sigmoid(links_of(problem).size() > 3),
      is_gated(has_sigmoid != (links_of(problem)[2].inputs.size() > 1)) {}

std::optional<std::string> DeltaNet::mismatch(bool needs_gate) const {
  if (!conv.biases.empty()) return "takes only a convolution without a bias";
  if ((is_gated || !needs_gate) && norm.size() == rule.heads.value_dim) return std::nullopt;
  return "takes only a gated norm of each head";
}

OpProblem delta_net_example(const DeltaHeads& heads, int taps, bool has_sigmoid) {
  const OperandShape channels = {heads.input_columns()};
  const OperandShape values = {heads.value_columns()};
  std::vector<OpProblem> links = {
      {std::make_shared<CausalConvOp>(made_up_weights(channels.columns * taps, 0), taps), {channels}, channels},
      gated_delta_rule_example(heads),
      {std::make_shared<RmsNormOp>(RmsNorm{made_up_weights(heads.value_dim, 1), 1e-4F}), {values}, values}};
  if (has_sigmoid) links.push_back({std::make_shared<SigmoidGateOp>(), {values}, values});
  links.back().inputs.push_back(values);
  return OpChain::of(std::move(links));
}

}  // namespace nybble
