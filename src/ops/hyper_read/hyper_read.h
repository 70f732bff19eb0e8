#pragma once

// The input of a block under hyper-connections, where the residual is four streams side by side. The inputs are those
// streams and a logit for each:
//
//   output = the sum over streams of (sigmoid(scale * logit + bias) + epsilon) * stream
//
// Without logits it is the streams' mean.

#include "ops/portable_op.h"

namespace nybble {

inline constexpr int kStreams = 4;

struct HyperReadOp : PortableOp {
  HyperReadOp(float own_scale, std::vector<float> own_biases, float own_epsilon)
      : scale(own_scale), biases(std::move(own_biases)), epsilon(own_epsilon) {}

  std::string_view name() const override { return "hyper_read"; }
  std::vector<float> constants() const override { return biases; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  float scale;
  std::vector<float> biases;
  float epsilon;
};

}  // namespace nybble
