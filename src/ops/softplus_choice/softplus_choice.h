#pragma once

// DeepSeek-V4's choice of experts, whose scores are sqrt(softplus(logit)). It turns the logits into ones on which a
// router with a softmax does the rest: the logarithm of its score for each chosen expert, and far less for the others.
//
// It chooses the top_k with the highest score + bias, and of equals the first. With a second input it takes the experts
// that this lists instead, and one that is listed twice counts twice.

#include "ops/portable_op.h"

namespace nybble {

struct SoftplusChoiceOp : PortableOp {
  static constexpr float kNotChosen = -200;
  static constexpr float kLeastChosen = -100;

  SoftplusChoiceOp(int own_top_k, std::vector<float> own_biases) : top_k(own_top_k), biases(std::move(own_biases)) {}

  std::string_view name() const override { return "softplus_choice"; }
  std::vector<float> constants() const override { return biases; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int top_k;
  std::vector<float> biases;  // one for each expert
};

}  // namespace nybble
